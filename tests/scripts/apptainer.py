"""Stands in for `apptainer exec` where the machine allows no container. It notes each call, and isolates nothing.

An image is a folder whose bin/ goes first on PATH. A mount at another path is mimicked by rewriting that path.
"""

import argparse
import csv
import json
import os
import sys

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--silent", action="store_true")
command = parser.add_subparsers(required=True).add_parser("exec", allow_abbrev=False)
command.add_argument("--nv", action="store_true")
command.add_argument("--rocm", action="store_true")
command.add_argument("--mount", action="append", type=lambda text: next(csv.reader([text])))
command.add_argument("--pwd", required=True)
command.add_argument("image")
command.add_argument("argv", nargs=argparse.REMAINDER)
call = parser.parse_args()

mounts = [dict(field.split("=", 1) for field in fields) for fields in call.mount]
mounts = {mount["destination"]: mount["source"] for mount in mounts}
settings = {name: value for name, value in os.environ.items() if name.startswith("APPTAINER")}
with open(os.environ["CALLS"], "a") as calls:
    calls.write(json.dumps(vars(call) | {"mount": mounts, "settings": settings}) + "\n")
if not all(map(os.path.exists, mounts.values())) or not os.path.isdir(call.image):
    print("FATAL: could not open the image or a mount's source", file=sys.stderr)
    sys.exit(255)


def outside(text):
    for destination, source in mounts.items():
        text = text.replace(destination, source)
    return text


env = {name: outside(value) for name, value in os.environ.items() if name not in settings}
env["PATH"] = f"{call.image}/bin:/usr/bin:/bin"
os.chdir(call.pwd)
os.execvpe(call.argv[0], list(map(outside, call.argv)), env)
