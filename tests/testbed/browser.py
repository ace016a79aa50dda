"""Opens a report in headless Chromium, in a frame like that of KFP's UI."""

import contextlib

from playwright.sync_api import sync_playwright

from testbed import install, servers

_FRAME = '<iframe sandbox="allow-scripts" style="width: 980px; height: 1500px; border: 0"></iframe>'
# Chromium's own calls home get no address.
_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def shown():
    """Yields a function that shows a report, and returns its frame."""
    path = next(filter(None, map(install.program, install.BROWSERS)), None)
    if path is None:
        servers.unavailable("Chromium")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=path, args=_FLAGS).new_page()
        troubles = []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda seen: troubles.append(seen))
        page.on("request", lambda request: troubles.append(request.url[:100]))

        def show(content):
            page.set_content(_FRAME)
            page.eval_on_selector(
                "iframe", "(frame, text) => frame.srcdoc = text", content.decode()
            )
            frame = page.query_selector("iframe").content_frame()
            frame.wait_for_selector("h1")
            frame.wait_for_load_state()
            assert frame.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert troubles == []
            return frame

        yield show
