"""Starts a server, and then nginx in front of it.

Usage: python nginx_proxy.py NGINX DIRECTORY DIRECTIVES PORT UPSTREAM_PORT COMMAND...
"""

import socket
import subprocess
import sys
import time
from pathlib import Path

CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
  uwsgi_temp_path t; scgi_temp_path t;
  server {{
    listen 127.0.0.1:{port} http2;
    {directives}
    location / {{ grpc_pass 127.0.0.1:{upstream_port}; }}
  }}
}}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main(nginx, directory, directives, port, upstream_port, *command):
    config = CONFIG.format(port=port, upstream_port=upstream_port, directives=directives)
    Path(directory, "nginx.conf").write_text(config)
    server = subprocess.Popen(command)  # the harness stops the whole process group
    while not is_listening(int(upstream_port)):
        if server.poll() is not None:
            return server.returncode
        time.sleep(0.1)
    return subprocess.call([nginx, "-p", directory, "-c", "nginx.conf"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
