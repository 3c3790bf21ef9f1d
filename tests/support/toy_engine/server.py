"""The toy engine's server. It logs a start, and then answers every GET with 200."""

import argparse
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

POOL_TOKENS = 3200


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


parser = argparse.ArgumentParser()
for name, kind in {"model": str, "--context": int, "--host": str, "--port": int}.items():
    parser.add_argument(name, type=kind)
args = parser.parse_args()
print(f"toy server 1.0.0\ntoy model: {args.model}\ntoy context: {args.context}")
print(f"toy pool: {POOL_TOKENS} tokens", flush=True)
if args.context > POOL_TOKENS:
    sys.exit("toy cannot hold a request")
server = HTTPServer((args.host, args.port), Handler)
print("toy is ready", flush=True)
server.serve_forever()
