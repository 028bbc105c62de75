"""What a user does on the playground."""

from playwright.sync_api import expect


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator("#turns .reply").last


def finished(reply):
    expect(reply.locator(".state")).to_contain_text("tokens a second")
    return reply.locator(".answer").text_content()


def choose(page, **settings):
    page.locator("#settings summary").click()
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if isinstance(value, str) else field.fill)(str(value))
