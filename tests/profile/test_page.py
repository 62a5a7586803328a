from playwright.sync_api import sync_playwright

from tests.nodes import recording

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def test_the_page_in_a_browser(on, need, tmp_path):
    kinds = ["idle"] * 100 + ["starved"] * 300 + ["one-block"] * 600
    run = recording(tmp_path / "run", kinds, command=("<script>alert(1)<b>",))
    on(None)("report", run, "--html", tmp_path / "page.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=need("chromium"), args=QUIET).new_page()
        fetched, problems = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        assert (len(fetched), problems) == (1, [])
        assert "<script>alert(1)<b>" in page.inner_text("h1")
        assert page.locator("script").count() == 0
        assert page.inner_text(".verdict") == "narrow"
        phases = page.locator(".phases td:first-child").all_inner_texts()
        assert phases == ["idle", "starved", "narrow"]
        assert page.locator(".slices tr").count() == 8
        assert page.inner_text(".slices .chosen td") == "1g.18gb"
        assert page.locator("svg path").first.bounding_box()["width"] > 500
