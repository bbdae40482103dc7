"""A sync policy.

As it stands, it copies everything a little while after the first change. The comments
in sdk/wit/policy.wit describe every event and action.
"""

from nodeferry_sdk import Description, Json
from nodeferry_sdk.policy import Decision, Job, SyncPolicy, export
from wit_world.imports.policy_types import Event, Event_Changed


class MyPolicy(SyncPolicy):
    description = Description(
        name="plugin-name",
        version="0.1.0",
        summary="Say here, in one line, what it does.",
        wants_changes=True,
        schema={
            "type": "object",
            "additionalProperties": False,
            "properties": {
                "delay_seconds": {
                    "description": "How long to gather changes. The default is 2.",
                    "type": "integer",
                    "minimum": 0,
                },
            },
        },
    )

    def decide(self, job: Job, state: Json, now: int, event: Event) -> Decision:
        """Only `state` is remembered between events. Keep it small."""
        if isinstance(event, Event_Changed):
            delay = int(1000 * job.config.get("delay_seconds", 2))
            state.setdefault("due", now + delay)
        decision = Decision()
        if "due" in state and state["due"] <= now:
            del state["due"]
            for hop in job.hops:
                decision.transfer(hop)
        # Each decision replaces the timer, so ask for it every time.
        decision.wake_at = state.get("due")
        return decision


Identity = Policy = export(MyPolicy())
