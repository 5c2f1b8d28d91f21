"""Google's real conversation writer behind the few options of `agy` that the tests use.

The `google-antigravity` package writes the same databases and `brain/` directories as `agy`. It
keeps no prompt log and no index, so a conversation is resumed by its id. The model is whatever
serves OpenAI's chat completions at MOCK_MODEL_URL.
"""

import argparse
import asyncio
import json
import os
import signal
from pathlib import Path

from google.antigravity import Agent
from google.antigravity.connections.local.local_openai_connection_config import (
    LocalOpenAIAgentConfig,
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="agy")
    parser.add_argument("-p", "--print", required=True, dest="prompt")
    parser.add_argument("--conversation", metavar="ID")
    parser.add_argument("--output-format", choices=["text", "json"], default="text")
    parser.add_argument("--kill", action="store_true", help="SIGKILL the writer after the reply")
    return parser.parse_args()


def kill_with_children() -> None:
    """Ends the writer, which is a child process, before it can close its database."""
    for children in Path("/proc/self/task").glob("*/children"):
        for child in children.read_text().split():
            os.kill(int(child), signal.SIGKILL)
    signal.raise_signal(signal.SIGKILL)


async def converse(arguments: argparse.Namespace) -> None:
    store = Path.home() / ".gemini" / "antigravity-cli"
    conversations = store / "conversations"
    conversations.mkdir(parents=True, exist_ok=True)
    config = LocalOpenAIAgentConfig(
        model="mock",
        base_url=os.environ["MOCK_MODEL_URL"],
        workspaces=[os.environ["PWD"]],
        save_dir=str(conversations),
        app_data_dir=str(store),
        conversation_id=arguments.conversation,
    )
    async with Agent(config) as agent:
        reply = await (await agent.chat(arguments.prompt)).text()
        if arguments.output_format == "json":
            reply = json.dumps({"conversation_id": agent.conversation_id, "response": reply})
        print(reply, flush=True)
        if arguments.kill:
            kill_with_children()


if __name__ == "__main__":
    asyncio.run(converse(parse_arguments()))
