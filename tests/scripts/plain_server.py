"""A server as people write it with the standard library: one request at a time, a backlog of 5, no Content-Length."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(order.get("sleep", 0))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if "cut_once" in order and not Path(order["cut_once"]).exists():
            Path(order["cut_once"]).touch()
            self.wfile.write(b'{"x": ')
            os._exit(1)
        self.wfile.write(json.dumps({"x": order.get("x", float("-inf"))}).encode())


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
