"""`LoadCoordinator` and the reassignment of users, with no process or socket."""

from harness.load.coordinator import LoadCoordinator
from harness.load.ipc import ReassignUsers, SetStreamCount, StopStage
from harness.load.schedule import generate_reassigned_schedules, generate_schedules
from harness.protocol.metrics import WorkerReport
from harness.results.profile import Profile
from tests.support.load_fakes import create_stage_state


def start_coordinator(output_directory, workers):
    """Returns the coordinator, and the list of the messages that it sends after `StartStage`."""
    messages, state = [], create_stage_state(output_directory)
    coordinator = LoadCoordinator(state, lambda *message: messages.append(message))
    coordinator.start(workers)
    messages.clear()
    return coordinator, messages


def test_the_ranks_of_failed_workers_are_reassigned_until_none_is_left(tmp_path):
    coordinator, messages = start_coordinator(tmp_path, ["a", "b", "c"])
    coordinator.handle_worker_failure("a")
    coordinator.handle_worker_failure("b")
    assert messages == [("b", ReassignUsers(0)), ("c", ReassignUsers(1)), ("c", ReassignUsers(0))]
    assert (coordinator.is_running, coordinator.problems) == (True, [])
    coordinator.handle_worker_failure("c")
    assert (coordinator.is_running, len(coordinator.problems)) == (False, 1)


def test_a_web_ui_stream_count_is_redistributed_after_a_failure(tmp_path):
    coordinator, messages = start_coordinator(tmp_path, ["a", "b"])
    coordinator.set_stream_count(SetStreamCount(9, 1))
    coordinator.handle_worker_failure("a")
    shares = [(worker, message.rank, message.workers) for worker, message in messages]
    assert shares == [("a", 0, 2), ("b", 1, 2), ("b", 0, 1)]


def test_one_workers_problem_stops_all_and_foreign_reports_are_ignored(tmp_path):
    coordinator, messages = start_coordinator(tmp_path, ["a", "b"])
    coordinator.handle_report("unknown", WorkerReport(problem="Ignored."))
    coordinator.handle_report("a", WorkerReport(stage_number=7, problem="Ignored."))
    coordinator.handle_report("a", WorkerReport(problem="No file descriptor.", done=True))
    assert messages == [("b", StopStage())]
    assert coordinator.state.aggregator.problems == ["No file descriptor."]


def test_reassigned_users_restart_in_order_within_the_rise_time():
    profile = Profile(shape="ramp", streams=100, duration_s=100, rise_s=5)
    original = list(generate_schedules(profile, 1, 2))
    starts = [s.from_s for s in generate_reassigned_schedules(profile, 40, 1, 2)]
    assert (len(starts), starts) == (len(original), sorted(starts))
    assert min(starts) >= 40
    assert [s for s in starts if s > 45] == [s.from_s for s in original if s.from_s > 45]
