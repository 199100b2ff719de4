"""The span attributes that spanbrake writes and reads. ``docs/reference.md`` describes each."""

from typing import Final, Literal

# The sort of step that each value of OPERATION stands for.
STEP_KINDS: Final[dict[str, Literal["model", "tool", "agent"]]] = {
    "chat": "model",
    "text_completion": "model",
    "generate_content": "model",
    "embeddings": "model",
    "execute_tool": "tool",
    "invoke_agent": "agent",
}

# OpenTelemetry GenAI conventions. The constants on PyPI are deprecated and lack cache_write.
OPERATION: Final = "gen_ai.operation.name"  # chat, execute_tool or invoke_agent
PROVIDER: Final = "gen_ai.provider.name"
CONVERSATION_ID: Final = "gen_ai.conversation.id"
AGENT_NAME: Final = "gen_ai.agent.name"  # the nearest agent, on every span of a run
AGENT_VERSION: Final = "gen_ai.agent.version"
REQUEST_MODEL: Final = "gen_ai.request.model"
REQUEST_MAX_TOKENS: Final = "gen_ai.request.max_tokens"
REQUEST_STREAM: Final = "gen_ai.request.stream"
RESPONSE_ID: Final = "gen_ai.response.id"
RESPONSE_MODEL: Final = "gen_ai.response.model"
FINISH_REASONS: Final = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK: Final = "gen_ai.response.time_to_first_chunk"  # seconds
TOOL_NAME: Final = "gen_ai.tool.name"
TOOL_CALL_ID: Final = "gen_ai.tool.call.id"
TOOL_TYPE: Final = "gen_ai.tool.type"
ERROR_TYPE: Final = "error.type"
SESSION_ID: Final = "session.id"
USER_ID: Final = "user.id"
ENVIRONMENT: Final = "deployment.environment.name"

# Usage and cost: on model spans only, so that a sum over all spans is the true total.
INPUT_TOKENS: Final = "gen_ai.usage.input_tokens"  # includes cache reads and writes
OUTPUT_TOKENS: Final = "gen_ai.usage.output_tokens"  # includes reasoning
CACHE_READ_TOKENS: Final = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS: Final = "gen_ai.usage.cache_write.input_tokens"
CACHE_WRITE_1H_TOKENS: Final = "anthropic.usage.cache_creation.ephemeral_1h_input_tokens"
REASONING_TOKENS: Final = "gen_ai.usage.reasoning.output_tokens"
USAGE_PARTIAL: Final = "spanbrake.usage.partial"  # the reply was not read to its end
USAGE_ESTIMATED: Final = "spanbrake.usage.estimated"  # the provider reported none
WEB_SEARCHES: Final = "spanbrake.usage.web_searches"
# The last prompt's size, where INPUT_TOKENS adds up several passes (compaction, server tools).
CONTEXT_TOKENS: Final = "spanbrake.usage.context_tokens"
CACHE_HIT_RATIO: Final = "spanbrake.cache.hit_ratio"
COST: Final = "gen_ai.usage.cost"  # USD
UNPRICED: Final = "spanbrake.cost.unpriced"
# A second library's span for a request that another span prices. Sums must pass it over.
DUPLICATE: Final = "spanbrake.duplicate"
# The parts of COST. One that is zero is left out.
COST_INPUT: Final = "spanbrake.cost.input"  # fresh input alone
COST_CACHE_READ: Final = "spanbrake.cost.cache_read"
COST_CACHE_WRITE: Final = "spanbrake.cost.cache_write"
COST_OUTPUT: Final = "spanbrake.cost.output"
COST_FEES: Final = "spanbrake.cost.fees"  # server tools

# Where a span stands.
RUN_ID: Final = "spanbrake.run.id"  # of the outermost agent; its sub-agents share it
RUN_NAME: Final = "spanbrake.run.name"  # the outermost agent's name, on every span of a run
ROOT: Final = "spanbrake.root"  # true on the outermost agent span, from its start
TURN: Final = "spanbrake.turn"  # from 1, counted by each agent for itself
KIND: Final = "spanbrake.kind"  # spans with no GenAI operation: recovery, pause, hook or event
# How a step ended, unless cleanly: failed, error_result, truncated, refused, cancelled,
# skipped, stopped or unfinished.
OUTCOME: Final = "spanbrake.outcome"
METADATA_PREFIX: Final = "spanbrake.metadata."

# What a request added to its conversation. Names and sizes only, so written at every capture level.
CONVERSATION: Final = "spanbrake.input.conversation"  # which of the agent's; left out for the first
INPUT_OFFSET: Final = "spanbrake.input.offset"  # messages that earlier spans already account for
INPUT_TOOLS: Final = "spanbrake.input.tools"  # the tool behind each result in the new messages
INPUT_TOOL_BYTES: Final = "spanbrake.input.tool_bytes"  # the size of each of those results
INPUT_OTHER_BYTES: Final = "spanbrake.input.other_bytes"  # the rest of the new messages
# What differs from the conversation's last request: model, tools, system or history. After
# history, the offset is 0 and the three attributes above describe the whole of it.
INPUT_CHANGED: Final = "spanbrake.input.changed"

# Tool spans.
TOOL_FINGERPRINT: Final = "spanbrake.tool.fingerprint"  # of name and arguments, keyed per run
TOOL_RESULT_FINGERPRINT: Final = "spanbrake.tool.result_fingerprint"
TOOL_RESULT_BYTES: Final = "spanbrake.tool.result_bytes"
TOOL_CPU_SECONDS: Final = "spanbrake.tool.cpu_seconds"  # absent where it cannot be told apart
TOOL_INFERRED: Final = "spanbrake.tool.inferred"  # known from messages; timed reply to request

# Loops: on tool spans (model spans for a repeated reply), and the run's worst on the agent span.
LOOP_COUNT: Final = "spanbrake.loop.count"
LOOP_KIND: Final = "spanbrake.loop.kind"
LOOP_ACTION: Final = "spanbrake.loop.action"  # warn or stop; absent when there is no loop
LOOP_STEPS: Final = "spanbrake.loop.steps"
LOOP_COST: Final = "spanbrake.loop.cost_usd"
LOOP_OBSERVED: Final = "spanbrake.loop.observed"  # the action was only marked, not taken
BUDGET_SPENT: Final = "spanbrake.budget.spent"  # the limit that was reached, in either mode

# A failure record, on the span that failed. Attributes, because Langfuse drops span events.
FAILURE_ID: Final = "spanbrake.failure.id"  # an agent span repeats the record that ended it
FAILURE_TYPE: Final = "spanbrake.failure.type"
FAILURE_REASON: Final = "spanbrake.failure.reason"  # our own words; never holds content
FAILURE_ERROR: Final = "spanbrake.failure.error_type"  # an SDK may overwrite ERROR_TYPE
FAILURE_TOOL: Final = "spanbrake.failure.tool"
FAILURE_TURN: Final = "spanbrake.failure.turn"
FAILURE_COST: Final = "spanbrake.failure.cost_usd"  # the run's, up to the failure
FAILURE_TIME: Final = "spanbrake.failure.time"  # ISO 8601, UTC
FAILURE_MESSAGE: Final = "spanbrake.failure.message"  # content
FAILURE_INPUT: Final = "spanbrake.failure.input"  # content
FAILURE_CONTEXT: Final = "spanbrake.failure.context"  # content: the last three messages in short

# Recovery spans are children of the call, cover the wait, and carry the failure that caused them.
RECOVERY_ACTION: Final = "spanbrake.recovery.action"  # retry, correct, fallback or escalate
RECOVERY_ATTEMPT: Final = "spanbrake.recovery.attempt"
# Pause spans cover the wait for a person.
PAUSE_ID: Final = "spanbrake.pause.id"
PAUSE_REASON: Final = "spanbrake.pause.reason"
PAUSE_DECISION: Final = "spanbrake.pause.decision"

# Explicit events.
EVENT_ID: Final = "spanbrake.event.id"  # what pairs it; a tool's is TOOL_CALL_ID
EVENT_UNPAIRED: Final = "spanbrake.event.unpaired"  # a closing half whose opener was elsewhere
EVENT_PARENT: Final = "spanbrake.event.parent_id"
EVENT_PROVIDER_DURATION: Final = "spanbrake.event.provider_duration_ms"
EVENT_TRIGGER: Final = "spanbrake.event.trigger"
EVENT_USER: Final = "spanbrake.event.user_id"
EVENT_STEP: Final = "spanbrake.event.at_step"

# Agent spans. Totals include sub-agents.
# completed, recovered (finished in spite of a failure), failed, loop, budget, turn_limit, policy,
# aborted, truncated, refused, cancelled or interrupted.
RUN_OUTCOME: Final = "spanbrake.run.outcome"
RUN_COST: Final = "spanbrake.run.cost_usd"
RUN_COST_INCOMPLETE: Final = "spanbrake.run.cost_incomplete"  # a call was unpriced or estimated
RUN_TURNS: Final = "spanbrake.run.turns"
RUN_TOOL_CALLS: Final = "spanbrake.run.tool_calls"
RUN_INPUT_TOKENS: Final = "spanbrake.run.input_tokens"
RUN_OUTPUT_TOKENS: Final = "spanbrake.run.output_tokens"
RUN_CACHE_HIT_RATIO: Final = "spanbrake.run.cache_hit_ratio"
RUN_FAILURES: Final = "spanbrake.run.failures"
RUN_WARNINGS: Final = "spanbrake.run.warnings"
RUN_RECOVERIES: Final = "spanbrake.run.recoveries"
RUN_PAUSED_SECONDS: Final = "spanbrake.run.paused_seconds"

# Content, present only as the capture level allows.
INPUT_MESSAGES: Final = "gen_ai.input.messages"  # on an agent span, its goal
OUTPUT_MESSAGES: Final = "gen_ai.output.messages"  # on an agent span, its final answer
SYSTEM_INSTRUCTIONS: Final = "gen_ai.system_instructions"
TOOL_DEFINITIONS: Final = "gen_ai.tool.definitions"
TOOL_ARGUMENTS: Final = "gen_ai.tool.call.arguments"
TOOL_RESULT: Final = "gen_ai.tool.call.result"
CONTENT_PREFIX: Final = "spanbrake.content."  # any other content of ours, such as an event's fields
