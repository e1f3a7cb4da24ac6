"""Invariants that hold for any sequence of commands."""

from hypothesis import given, settings
from hypothesis import strategies as st

from purvey.orders import commands, rules, schedule
from purvey.orders.record import (
    FORMAT,
    ActionSnapshot,
    Customer,
    Failure,
    Lease,
    Record,
    StoredProposal,
    Value,
)

JSON = Value.from_json('{"data":{"text":"你好"}}'.encode())
ids = st.sampled_from("ab")
jobs = st.sampled_from(["work", "stop", "tidy"])
action_snapshots = st.builds(
    ActionSnapshot,
    mode=st.sampled_from(["async", "async_multi"]),
    execution_policy=st.sampled_from(["readonly", "plain", "steps", "outside"]),
    timeout_seconds=st.just(3600),
    on_select=st.booleans(),
    on_cancel=st.booleans(),
    try_cancel=st.booleans(),
)
command_specs = st.one_of(
    st.builds(commands.Select, ids),
    st.builds(commands.Cancel, st.sampled_from(["user_cancelled", "expired"]), st.booleans()),
    st.builds(commands.Propose, st.builds(StoredProposal, ids, st.just(JSON))),
    st.builds(commands.Withdraw, ids),
    st.builds(commands.Complete, st.just(JSON), st.none() | ids),
    st.sampled_from(
        [
            commands.Commit(),
            commands.Resume(),
            commands.Reconcile(),
            commands.Fail(Failure("permanent", "败")),
        ]
    ),
    jobs,
    st.sampled_from(
        [commands.BeginOnce("a", lease_id="work"), commands.FinishOnce("a", JSON, lease_id="work")]
    ),
    st.sampled_from(
        [
            commands.Postpone(lease_id="work"),
            commands.RecordCrash("错", lease_id="work"),
            commands.RecordTryCancelResult(True, lease_id="stop"),
        ]
    ),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    action_snapshots,
    st.lists(st.tuples(command_specs, st.sampled_from([0, 1, 1000])), min_size=5, max_size=25),
)
def test_no_command_sequence_changes_a_terminal_state_stalls_an_order_or_mutates_its_input(
    action_snapshot, sequence
):
    now = 1_800_000_000
    draft = Record(
        format=FORMAT,
        id="ord_0123456789",
        market="relay",
        task_id="t",
        action="job",
        action_snapshot=action_snapshot,
        customer=Customer("u"),
        input=JSON,
        fingerprint="f",
        created_at=now,
    )
    order = rules.place_order(draft, now).record
    for command_spec, seconds in sequence:
        now += seconds
        command = (
            commands.Start(
                command_spec,
                Lease(command_spec, now + 900),
                action_snapshot.execution_policy,
                order.selected_index,
            )
            if isinstance(command_spec, str)
            else command_spec
        )
        before, original = order.copy(), order
        try:
            order = rules.apply_command(original, command, now).record
        except commands.Refused as refused:
            assert refused.state == before.state
        assert original == before
        if before.has_ended:
            assert (order.state, order.result, order.failure) == (before.state, before.result, before.failure)
        if order.state == "cancelled" and before.state != "cancelled":
            assert not before.committed or isinstance(command, commands.RecordTryCancelResult)
        assert order.has_ended or order.held or schedule.get_next_due_time(order) is not None
