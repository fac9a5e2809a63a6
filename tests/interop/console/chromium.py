import shutil

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def launch(playwright):
    return playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])
