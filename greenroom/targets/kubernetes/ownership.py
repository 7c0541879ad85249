"""Names and labels. Only what carries our labels is ever found, replaced or removed."""

from dataclasses import dataclass
from typing import Literal

from greenroom.settings.target import TargetSettings
from greenroom.submission.names import service_name
from greenroom.targets.kubernetes.api import Object

Role = Literal["package", "service", "profiler"]

# A label has the owner's service name, as not every id is a valid label. An annotation has the id itself.
OWNER = "greenroom/owner"
ROLE = "greenroom/role"
# New with each creation, so that the pods of a namesake that is still leaving are not taken for ours.
LAUNCH = "greenroom/launch"


def our_labels(settings: TargetSettings) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "greenroom",
        "app.kubernetes.io/instance": settings.installation or "default",
    }


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())


@dataclass(frozen=True)
class Identity:
    """Of an owner's Job or service, and of the ConfigMap that has its spec. With no role: of all of them."""

    settings: TargetSettings
    owner: str
    role: Role | None = None

    @property
    def service_name(self) -> str:
        return service_name(self.owner, self.settings.namespace)

    @property
    def name(self) -> str:
        return self.service_name if self.role == "service" else f"{self.service_name}-{self.role}"

    @property
    def replicas(self) -> int:
        return self.settings.replicas if self.role == "service" else 1

    @property
    def labels(self) -> dict[str, str]:
        return (
            our_labels(self.settings) | {OWNER: self.service_name} | ({ROLE: self.role} if self.role else {})
        )

    @property
    def selector(self) -> str:
        return selector(self.labels)

    def metadata(self, launch: str, annotations: dict[str, str] | None = None) -> Object:
        return {
            "name": self.name,
            "namespace": self.settings.namespace,
            "labels": self.settings.labels | self.labels | {LAUNCH: launch},
            "annotations": {OWNER: self.owner, **(annotations or {})},
        }
