"""Not waiting for a scheduled flow's next run."""

from greenroom.cli.hosting.connection import prefect_api, standing_url
from greenroom.errors import GreenroomError


def run_soon(*deployments: str) -> bool:
    """Start scheduled flows now, where a worker has them. Returns whether that could be done."""
    if not standing_url():
        return False
    try:
        with prefect_api():
            from prefect.client.orchestration import get_client
            from prefect.exceptions import ObjectNotFound

            try:
                with get_client(sync_client=True) as client:
                    for name in deployments:
                        client.create_flow_run_from_deployment(
                            client.read_deployment_by_name(f"{name}/default").id
                        )
            except ObjectNotFound:
                return False
    except GreenroomError:
        return False
    return True
