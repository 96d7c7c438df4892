"""Uploads a file through the messages that `uploads.js` sends."""

import secrets

_CHUNK = 1000


def announce(mouse, field, name, size):
    kind, key = mouse.find("data-field", field)["attributes"]["data-kind"], secrets.token_hex(4)
    mouse.send(upload={"files": [{"key": key, "field": field, "kind": kind, "name": name, "size": size}]})
    return key


def upload(mouse, field, name, content):
    key = announce(mouse, field, name, len(content))
    for start in range(0, len(content) or 1, _CHUNK):
        chunk = memoryview(content)[start : start + _CHUNK]
        mouse.control.widget._handle_custom_msg({"upload": {"key": key}}, [chunk])
    return key
