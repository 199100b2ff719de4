"""A CrewAI crew with a budget. Needs: pip install '.[crewai]' 'crewai[anthropic]'"""

from crewai import Agent, Crew, Task
from crewai.tools import tool

import spanbrake
from spanbrake.integrations.crewai import guard

spanbrake.instrument()


@tool
def search(query: str) -> str:
    """Search the help centre."""
    return "Refunds take five working days."


researcher = Agent(
    role="researcher",
    goal="Answer from the help centre",
    backstory="You work in customer support.",
    llm="anthropic/claude-haiku-4-5",
    tools=[search],
)
task = Task(description="How long do refunds take?", expected_output="A sentence", agent=researcher)
crew = guard(Crew(agents=[researcher], tasks=[task]), budget_usd=0.50)

try:
    print(crew.kickoff().raw)
except spanbrake.Stopped as stop:
    print("Stopped:", stop)
