import pkgutil
import re
import shlex

from megaloom import Config
from megaloom.models.families.registry import BUILT_IN
from megaloom.tools.megatron import translate
from megaloom.tools.megatron.flags import FLAGS
from scripts import flag_reference

TEXT = flag_reference.PAGE.read_text()


def test_the_flag_table_is_current():
    assert flag_reference.page() == TEXT, "Run scripts/flag_reference.py."


def test_the_table_names_real_keys():
    config = Config().model_dump()
    config["model"] = {name for provider in BUILT_IN.values() for name in provider.model_fields} | {
        "provider"
    }
    for flag in FLAGS.values():
        section, _, name = flag.key.partition(".")
        assert not section or (name in config[section] if name else section in config), flag


def test_the_python_names_exist():
    names = re.findall(r"`((?:megaloom|ModelProvider)\.[\w.]+)", TEXT)
    assert len(names) > 10
    for name in names:
        assert pkgutil.resolve_name(name if name.startswith("megaloom") else f"megaloom.{name}")


def test_the_first_command_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = re.search(r"pretrain_gpt.py \\\n(.*?)```", TEXT, re.DOTALL)[1].replace("\\", "")
    assert translate("gpt", shlex.split(command), 2).config.train.steps == 20
