"""Four clients ask a server on loopback, each as soon as it has its last answer: clients.py PORT REQUESTS"""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

port, requests = map(int, sys.argv[1:])


def ask(number):
    draw = random.Random(number)
    tokens = [draw.randrange(4000) for _ in range(draw.randint(16, 128))]
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/classify", json.dumps({"tokens": tokens}), {"Content-Type": "application/json"})
    scores = json.load(connection.getresponse())["scores"]
    connection.close()
    return number, scores


with ThreadPoolExecutor(4) as clients:
    for answer in clients.map(ask, range(requests)):
        print(json.dumps(answer), flush=True)
