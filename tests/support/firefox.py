"""Drives a stock Firefox, which Playwright cannot, through the browser's own Marionette protocol."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager


@contextmanager
def firefox(profile):
    """Gives a function that sends one WebDriver command, and returns its value."""
    (profile / "user.js").write_text('user_pref("marionette.port", 0);')
    command = [os.environ["FIREFOX"], "--headless", "--marionette", "--no-remote", "--profile", profile]
    browser, port, deadline = subprocess.Popen(command), profile / "MarionetteActivePort", time.time() + 90
    try:
        while not (port.exists() and port.read_text()):
            assert time.time() < deadline and browser.poll() is None, "Firefox did not start"
            time.sleep(0.1)
        with socket.create_connection(("127.0.0.1", int(port.read_text())), 90) as connection:
            stream = connection.makefile("rb")

            def receive():
                return json.loads(stream.read(int(b"".join(iter(lambda: stream.read(1) or b":", b":")))))

            def ask(name, **parameters):
                message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
                connection.sendall(b"%d:%s" % (len(message), message))
                _, _, error, result = receive()
                assert error is None, error
                return result.get("value")

            receive()
            ask("NewSession")
            yield ask
    finally:
        browser.terminate()
        browser.wait()
