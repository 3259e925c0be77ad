"""Usage: openai_agent.py INSTRUCTIONS TASK"""

import sys

from agents import Agent, Runner, function_tool


@function_tool
def multiply(a: int, b: int) -> str:
    """Multiplies two numbers."""
    return f"product={a * b}"


instructions, task = sys.argv[1:]
agent = Agent(name="Calculator", instructions=instructions, tools=[multiply])
print(Runner.run_sync(agent, task).final_output)
