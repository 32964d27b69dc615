"""The mutation benchmark's generator. The benchmark itself takes hours, so no test runs it."""

from benchmarks.mutation_generator import mutate_source

SOURCE = """\
def close_if_late(stream, delay_s):
    log.info("closing")
    if delay_s > 1:
        stream.close()
"""


def test_each_mutant_has_one_change_and_an_id_that_survives_a_line_shift():
    mutants = list(mutate_source("pipeline/stream.py", SOURCE))
    assert {mutant.get_source() for mutant in mutants} == {
        SOURCE.replace("> 1", ">= 1"),
        SOURCE.replace("> 1", "> 2"),
        SOURCE.replace("stream.close()", "pass"),
    }
    assert "- stream.close()\n+ pass" in {mutant.diff for mutant in mutants}
    ids = {mutant.id for mutant in mutants}
    assert len(ids) == len(mutants)
    assert ids == {m.id for m in mutate_source("pipeline/stream.py", f"import os\n\n\n{SOURCE}")}
