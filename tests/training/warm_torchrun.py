"""`warm_torchrun.py SOCKET ARGUMENT...` is `torchrun ARGUMENT...` in a pod. See warm.py."""

import json
import os
import signal
import socket
import sys

request = {"arguments": sys.argv[2:], "environment": dict(os.environ), "folder": os.getcwd()}
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
    signal.signal(signal.SIGTERM, lambda *_: server.shutdown(socket.SHUT_WR))
    sys.exit(int(server.recv(1) or 1))
