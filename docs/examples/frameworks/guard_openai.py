"""The plain openai client needs no adapter: its calls count in the run that they are made in."""

import openai

import spanbrake

spanbrake.instrument()
client = openai.OpenAI()

with spanbrake.agent("greeter", budget_usd=0.50) as run:
    response = client.responses.create(model="gpt-6-luna", input="Say hello.")

print(response.output_text)
print(f"{run.turns} turn, ${run.cost_usd:.6f}")
