"""The gallery itself is driven in test_predict_tab.py."""

import http.server
import threading

from synthetic import create_phantom, encode_image

from cxr_hf.ui.examples import PUBLIC_EXAMPLES, ExampleGallery


def test_download_continues_after_a_dropped_connection(monkeypatch):
    content, requested_names = encode_image(create_phantom()), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_names.append(self.path.removeprefix("/"))
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:-1] if len(requested_names) == 2 else content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("CXR_EXAMPLES_URL", f"http://127.0.0.1:{server.server_port}")
        gallery = ExampleGallery({})
        assert "<img" not in list(gallery.stream_initial_html())[-1] and requested_names == []
        failure, success = (list(gallery.stream_html())[-1] for _ in range(2))
        server.shutdown()
    first_name, second_name, third_name = PUBLIC_EXAMPLES.values()
    assert requested_names == [first_name, second_name, second_name, third_name]
    assert "<img" not in failure and success.count("<img") == 3
    assert list(gallery.stream_initial_html()) == [success]
