"""Starting and stopping a service, with its metrics and HTTP routes."""
