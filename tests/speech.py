"""Recordings of synthetic speech."""

import os
import shutil
import subprocess

import pytest


def spoken(text, file, voice="en-us"):
    if not shutil.which("espeak-ng"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("espeak-ng is not installed")
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", file, text], check=True)
    return file
