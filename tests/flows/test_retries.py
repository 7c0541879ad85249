from prefect.states import Failed

from greenroom.errors import BadInputError, TransientError
from greenroom.flows.package_job import download as task


def test_only_an_outage_is_retried_and_not_before_the_time_that_it_names(monkeypatch):
    slept = []
    monkeypatch.setattr("greenroom.flows.runtime.retries.time.sleep", slept.append)
    errors = BadInputError("a typo"), KeyError("a fault"), TransientError("429", retry_after=17)
    assert [task.retry_condition_fn(task, None, Failed(data=error)) for error in errors] == [
        False,
        False,
        True,
    ]
    assert slept == [17]
