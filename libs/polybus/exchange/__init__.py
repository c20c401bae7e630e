"""What the services need from an exchange, with nothing particular to one."""
