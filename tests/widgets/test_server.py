"""`nbtools workbench` as a process, driven through its WebSocket. tests/browser/test_hosts.py has the page."""

import json
import re
import signal
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from websocket import WebSocketBadStatusException, create_connection

from tests.widgets.files import silu_file

PROGRAM = """
import sys, time
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.cli import main

@S.define
def endless(draft, label: str):
    try:
        while True:
            progress.report(label)
            time.sleep(0.5)
    finally:
        print("cleaned up")

sys.exit(main(["workbench", sys.argv[1], "--no-browser"]))
"""


def test_it_listens_on_the_loopback_alone_and_lets_work_clean_up_when_it_is_stopped(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(silu_file(tmp_path / "toy.onnx"))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            listening = [each for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
            assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
            page = build_opener(ProxyHandler({})).open(url).read().decode()
            address, direct = url.replace("http", "ws").replace("/?", "/channel?"), {"http_no_proxy": ["127.0.0.1"]}
            for wrong, origin in [(address[:-1], None), (address, "http://127.0.0.1:1")]:
                with pytest.raises(WebSocketBadStatusException, match="403"):
                    create_connection(wrong, origin=origin, **direct)

            channel, widget = create_connection(address, timeout=60, **direct), re.search(r'widget="(\w+)"', page)[1]
            for content in ({"click": "surgery endless"}, {"fields": {"endless.label": "on"}, "click": "Preview"}):
                channel.send(
                    json.dumps({"id": widget, "data": {"method": "custom", "content": content}, "buffers": []})
                )
            while "Previewing: on" not in channel.recv():
                pass
        finally:
            process.send_signal(signal.SIGTERM)
            output, errors = process.communicate(timeout=60)
    assert process.returncode == 0
    assert output.endswith("cleaned up\n")
    assert "Traceback" not in errors
