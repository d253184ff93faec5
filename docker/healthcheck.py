"""The image's health check: exits with 0 when the server in this container is ready."""

import http.client
import os
import sys

port = os.environ.get("LOWBIT_PORT", "")
connection = http.client.HTTPConnection("localhost", int(port) if port.isdecimal() else 8000, timeout=4)
try:
    connection.request("GET", "/v2/health/ready")
    reply = connection.getresponse()
except OSError as error:
    sys.exit(f"Nothing answers on port {connection.port} ({error}); choose the port with LOWBIT_PORT.")
sys.exit(0 if reply.status == 200 else reply.read().decode())
