"""A supplier's project, created from the wheel, built by `sam build` and deployed with IAM enforced."""

import pytest

from tests.deployed.build_artifacts import BuildArtifacts, add_extra_service, build_project, set_architecture
from tests.deployed.deployment import deploy_stack
from tests.installation import PROJECT_NAME
from tests.shared_directories import create_shared_directory

CHAT_WITH_OWN_DEPENDENCY = (
    "\nimport semver\n\n@app.chat()\ndef version(chat):\n    return str(semver.Version(1, 2).bump_patch())\n"
)


@pytest.fixture(scope="session")
def artifacts(wheel_installation, tmp_path_factory):
    def build_extended_project(directory):
        project_directory = wheel_installation.copy_project(directory)
        set_architecture(project_directory)
        add_extra_service(project_directory)
        for name, text in (("requirements.txt", "semver==3.0.2\n"), ("service.py", CHAT_WITH_OWN_DEPENDENCY)):
            with (project_directory / "layers/service" / name).open("a") as file:
                file.write(text)
        build_project(project_directory)

    directory = create_shared_directory(tmp_path_factory, "artifacts", build_extended_project)
    return BuildArtifacts(directory / PROJECT_NAME / ".aws-sam/build")


@pytest.fixture(scope="module")
def deployment(artifacts, tmp_path_factory):
    # The emulator cannot serve the streaming route. test_streaming.py runs that function.
    with deploy_stack(artifacts, tmp_path_factory.mktemp("deployment"), Streaming="never") as running:
        yield running
