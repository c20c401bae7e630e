"""Appends each message that Apprise posts to /tmp/received, one a line."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open("/tmp/received", "a") as file:
            print(json.dumps(body["message"]), file=file)
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 8700), Receiver).serve_forever()
