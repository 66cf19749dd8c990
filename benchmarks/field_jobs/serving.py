"""What both servers share. Each serves on loopback, until clients in another process have had their answers."""

import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import uvicorn
from pydantic import BaseModel
from torch import nn

REQUESTS = 1600
answers = []
"""Each request's number and scores, in the order in which they came."""


class Request(BaseModel):
    tokens: list[int]


def make_classifier():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(192, 4, 768, batch_first=True), 3)
    return nn.Sequential(nn.Embedding(4000, 192), layers, nn.Linear(192, 10)).eval()


def serve(app):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app))
    command = [sys.executable, Path(__file__).with_name("clients.py"), str(listener.getsockname()[1]), str(REQUESTS)]

    def wait_for_clients():
        with subprocess.Popen(command, stdout=subprocess.PIPE) as clients:
            for line in clients.stdout:
                answers.append(json.loads(line))
        server.should_exit = True

    threading.Thread(target=wait_for_clients).start()
    server.run([listener])


def progress():
    return len(answers) / REQUESTS


def scores():
    if len(answers) != REQUESTS:
        sys.exit(f"Only {len(answers)} of {REQUESTS} requests were answered.")
    return [own for _, own in sorted(answers)]
