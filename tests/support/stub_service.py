"""A service that starts at once and answers only its health check, for injecting faults.

It dies as it starts while its home has a file `crash`, and waits to start while there is one `slow`.
It is not healthy if the file `hung` has its process id.
"""

import json
import os
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if Path("hung").exists() and Path("hung").read_text() == str(os.getpid()):
            time.sleep(600)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"gpu_counts": {}}).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if Path("crash").exists():
        sys.exit("Out of luck.")
    while Path("slow").exists():
        time.sleep(0.02)
    server = HTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[2].removeprefix("--fd=")))
    server.server_activate()
    server.serve_forever()
