"""The address of the tests' group bot, and the text in each bot's request."""

from purvey.backends import DingTalk, Feishu, Slack, WeCom

URL = "https://bot.test/send?key=the-bots-password"
TEXT_GETTER_BY_BOT = {
    WeCom: lambda body: body["msgtype"] == "text" and body["text"]["content"],
    DingTalk: lambda body: body["msgtype"] == "text" and body["text"]["content"],
    Feishu: lambda body: body["msg_type"] == "text" and body["content"]["text"],
    Slack: lambda body: body["text"],
}
