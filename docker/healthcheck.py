"""The image's health check: exits with 0 when the server in this container is ready."""

import http.client
import os
import ssl
import sys

text = os.environ.get("LOWBIT_PORT", "")
port = int(text) if text.isdecimal() else 8000
# A certificate is for the server's public name, not for localhost, and the check sends no secret.
unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE

# TLS may be set by flags, which this process cannot see. A server with TLS hangs up on plain HTTP.
errors = []
for connection in (
    http.client.HTTPConnection("localhost", port, timeout=4),
    http.client.HTTPSConnection("localhost", port, timeout=4, context=unverified),
):
    try:
        connection.request("GET", "/v2/health/ready")
        reply = connection.getresponse()
    except (OSError, http.client.HTTPException) as error:
        errors.append(error)
    else:
        sys.exit(0 if reply.status == 200 else reply.read().decode())
sys.exit(f"Nothing answers on port {port} ({errors[0]}); choose the port with LOWBIT_PORT.")
