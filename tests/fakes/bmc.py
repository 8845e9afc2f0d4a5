"""A BMC's two faces: an `ipmitool` script, and a Redfish service on the loopback interface."""

import base64
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

USER, PASSWORD = "power-reader", "s3cret pass"
DCMI_READING = """
    Instantaneous power reading:                   412 Watts
    Minimum during sampling period:                 90 Watts
    Maximum during sampling period:                800 Watts
    Average power reading over sample period:      157 Watts
    Sampling period:                          01473439 Seconds.
    Power reading state is:                   activated
"""


def install_ipmitool(folder, stdout=DCMI_READING, stderr="", status=0, delay_s=0):
    """Returns the file in which each call leaves a line: its arguments, a bar, and the password that it got."""
    folder.mkdir(exist_ok=True)
    (script := folder / "ipmitool").write_text(
        f"#!/bin/sh\necho \"$*|$IPMI_PASSWORD\" >> '{folder}/calls'\n/bin/sleep {delay_s}\n"
        f"echo '{stdout}'\necho '{stderr}' >&2\nexit {status}\n"
    )
    script.chmod(0o755)
    return folder / "calls"


def make_certificate(folder):
    """A self-signed certificate for 127.0.0.1, with key.pem beside it."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=bmc"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        page = self.server.pages.get(self.path, 404)
        if self.headers["Authorization"] != f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}":
            page = 401
        self.send_response(page if isinstance(page, int) else 308 if isinstance(page, str) else 200)
        if isinstance(page, str):
            self.send_header("Location", page)
        self.end_headers()
        self.wfile.write(page if isinstance(page, bytes) else json.dumps(page).encode())

    def log_message(self, *arguments):
        pass


class Redfish(HTTPServer):
    """`pages` holds by path a document, raw bytes, a status, or the text of a redirect's target."""

    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), _Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_name("key.pem"))
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url, self.requests = f"https://127.0.0.1:{self.server_port}", []
        self.pages = {
            "/redfish/v1/Chassis": {"Members": [{"@odata.id": f"/redfish/v1/Chassis/{n}"} for n in ("Disks", "1")]},
            "/redfish/v1/Chassis/Disks": {"Id": "Disks"},
            "/redfish/v1/Chassis/1": {"Power": {"@odata.id": "/redfish/v1/Chassis/1/Power"}},
            "/redfish/v1/Chassis/1/Power": {"PowerControl": [{"PowerConsumedWatts": 344}]},
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
