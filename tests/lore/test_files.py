import base64
import io
import json
import os
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lore.helpers import activate_book, build_entry, count_words, get_included_ids, run_chat
from PIL import Image, PngImagePlugin

from windowfit.errors import InvalidInput
from windowfit.lore import Book, Lore, check, load, save, to_marinara

OWL_ENTRY = {"keys": ["owl"], "content": "Hoot, says {{char}}. 梟"}


def build_card(*entries, version=2, **book):
    return {"spec": f"chara_card_v{version}", "data": {"name": "Tobin", "character_book": {**book, "entries": entries}}}


def load_tavern_book(*entries, **book):
    return load(
        {
            **book,
            "entries": {
                str(index): {"uid": index, "content": "text", **fields} for index, fields in enumerate(entries)
            },
        }
    )


def build_png(**chunks):
    info = PngImagePlugin.PngInfo()
    file = io.BytesIO()
    for keyword, value in chunks.items():
        info.add_text(keyword, base64.b64encode(json.dumps(value).encode()).decode())
    Image.new("RGB", (2, 2)).save(file, "PNG", pnginfo=info)
    return file.getvalue()


def build_zip(content, name="card.json", method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        archive.writestr(name, content)
    return file.getvalue()


CARD_JSON = json.dumps(build_card(OWL_ENTRY), ensure_ascii=False, indent=1)


@pytest.mark.parametrize(
    "content",
    [
        CARD_JSON.encode(),
        CARD_JSON.replace("\n", "\r\n").encode("utf-8-sig"),
        CARD_JSON.encode("utf-16"),
        build_png(chara=build_card(OWL_ENTRY)),
        build_png(Chara=build_card(OWL_ENTRY)),
        build_png(chara=build_card(), ccv3=build_card(OWL_ENTRY, version=3)),
        build_zip(CARD_JSON),
        b"\xff\xd8\xff a picture" + build_zip(CARD_JSON),
    ],
    ids=["json", "bom-crlf", "utf-16", "png", "png-case", "png-v3", "charx", "charx-after-jpeg"],
)
def test_a_card_in_any_container(content, tmp_path):
    path = tmp_path / "CARD.BIN"
    path.write_bytes(content)
    assert [included.text for included in activate_book(load(path), "an owl").included] == ["Hoot, says Tobin. 梟"]


@pytest.mark.parametrize(
    "document", [{"spec": "chara_card_v2", "data": {"name": "A"}}, {"name": "A", "first_mes": "Hi"}]
)
def test_a_card_with_no_book_is_an_empty_book(document):
    assert load(build_png(chara=document)).entries == ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (CARD_JSON.encode()[:40], "line 4"),
        (b"\xff\xd8\xff\xe0 a picture", "not UTF-8 JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"model": "x"}', "no lorebook"),
        (b'{"entries": 3}', "list of entries"),
        (b'{"entries": [{}, 3]}', r"entries\[1\]"),
        (b'{"entries": [{"uid": 7, "comment": "Inn", "order": "soon"}]}', r"entry 7 \(Inn\), order is 'soon'"),
        (b'{"entries": [{"order": NaN}]}', "finite"),
        (build_png(), "contains no card"),
        (build_png(chara=build_card(OWL_ENTRY))[:100], "cut off"),
        (build_zip(CARD_JSON)[:60], "cut off"),
        (build_zip(CARD_JSON, "other.json"), "card.json"),
        (build_zip(CARD_JSON, method=zipfile.ZIP_BZIP2), "deflated"),
        (build_zip(b" " * 40_000_000), "decompresses to more than 32 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(content, message, tmp_path):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises(InvalidInput, match=rf"bad\.json: .*{message}"):
        load(path)


@pytest.mark.parametrize(
    "content", [build_png(chara=build_card(OWL_ENTRY)), build_zip(CARD_JSON)], ids=["png", "charx"]
)
def test_corruption_at_any_offset_loads_correctly_or_raises(content):
    for offset in range(len(content)):
        for corrupted in (content[:offset], content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :]):
            try:
                book = load(corrupted)
            except InvalidInput:
                continue
            assert book == load(content)


FIELD_NAMES = (
    "id uid key keys content order position role extensions sticky delay group scanDepth probability windowfit"
)
VALUES = st.sampled_from([None, True, -1, 1.5, 1e400, 10**400, "", "x", "4", [], [None, 1], [[]], {}, {"position": []}])
FIELDS = st.dictionaries(
    st.sampled_from([*FIELD_NAMES.split(), "name", "tokenBudget", "contextConfig"]), VALUES, max_size=3
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(FIELDS, FIELDS)
def test_arbitrary_field_values_round_trip_or_raise(fields, book):
    for file in (
        {**book, "entries": [fields]},
        {"type": "marinara_lorebook", "data": {"lorebook": book, "entries": [fields]}},
        {"lorebookVersion": 5, "entries": [fields], "categories": [book]},
        {"type": "risu", "data": [fields]},
    ):
        try:
            loaded = load(file)
        except InvalidInput:
            continue
        assert activate_book(load(to_marinara(loaded)), "x").included == activate_book(loaded, "x").included


class TestImportSemantics:
    def test_a_higher_order_is_admitted_first_and_inserted_last(self):
        book = load_tavern_book(*({"key": ["x"], "order": order} for order in (300, 100, 200)), token_budget=2)
        assert get_included_ids(activate_book(book, "x")) == ["2", "0"]

    def test_card_priority_overrides_order(self):
        book = load(
            build_card({**OWL_ENTRY, "priority": 9, "insertion_order": 1}, {**OWL_ENTRY, "priority": 1}, token_budget=4)
        )
        assert get_included_ids(activate_book(book, "owl")) == ["0"]

    def test_entries_trigger_recursion_by_default(self):
        for prevent_recursion, expected in ((None, ["0", "1"]), (True, ["0"])):
            book = load_tavern_book(
                {"key": ["a"], "preventRecursion": prevent_recursion}, {"key": ["text"]}, recursive_scanning=True
            )
            assert get_included_ids(activate_book(book, "a")) == expected

    @pytest.mark.parametrize(("text", "is_match"), [("owwl", False), ("OWWL", True), ("A.B", True), ("axb", False)])
    def test_patterns_are_per_key(self, text, is_match):
        for book in (
            load_tavern_book({"key": "/OW{1,2}L/, a.b"}),
            load(
                build_card({**OWL_ENTRY, "keys": ["/OW+L/", "a.b"], "use_regex": True, "extensions": {"position": 0}})
            ),
        ):
            assert bool(get_included_ids(activate_book(book, text))) == is_match

    def test_use_regex_applies_to_cards_from_other_editors(self):
        assert get_included_ids(
            activate_book(load(build_card({**OWL_ENTRY, "keys": ["ow+l"], "use_regex": True}, version=3)), "owwl")
        ) == ["0"]

    def test_name_macros_are_expanded_in_keys(self):
        assert get_included_ids(
            activate_book(load_tavern_book({"key": ["{{user}}'s cat"]}), "mika's cat", user="Mika")
        ) == ["0"]

    def test_timers_count_messages(self):
        book = load_tavern_book({"key": ["a"], "sticky": 4, "scanDepth": 1}, {"constant": True, "delay": 5})
        assert run_chat(book, "a", "b", "b", "b") == [["0"], ["0"], ["1", "0"], ["1"]]

    def test_depth_0_scans_nothing(self):
        assert get_included_ids(
            activate_book(load_tavern_book({"key": ["a"], "scanDepth": 0}, {"constant": True, "scanDepth": 0}), "a")
        ) == ["1"]

    def test_disable_and_use_probability_flags(self):
        constant_fields = {"constant": True, "probability": 0}
        book = load_tavern_book(
            {**constant_fields, "useProbability": False},
            constant_fields,
            {"constant": True, "disable": True, "enabled": True},
        )
        assert get_included_ids(activate_book(book, "a")) == ["0"]

    def test_positions_and_roles(self):
        book = load_tavern_book(*({"position": code, "role": code % 3} for code in range(8)))
        assert [imported.position for imported in book.entries] == ["before", "after"] * 2 + [
            "depth",
            "before",
            "after",
            "outlet",
        ]
        assert [imported.role for imported in book.entries[:3]] == ["system", "user", "assistant"]
        extensions = {"position": 4, "depth": 2, "role": 1, "match_whole_words": True}
        (imported,) = load(build_card({"position": "after_char", "extensions": extensions})).entries
        assert (imported.position, imported.depth, imported.role, imported.match_whole_words) == (
            "depth",
            2,
            "user",
            True,
        )

    def test_decorators(self):
        content = "@@shiny 1\r\n@@@depth 2\r\n@@role user\n@@@role assistant\n@@exclude_keys toy, fake\n\nHoot @@here"
        book = load({"spec": "lorebook_v3", "data": {"entries": [{**OWL_ENTRY, "content": content}]}})
        (imported,) = activate_book(book, "owl").included
        assert (imported.text, imported.position, imported.depth, imported.role) == ("Hoot @@here", "depth", 2, "user")
        assert get_included_ids(activate_book(book, "fake owl")) == []
        assert book.notes == ("`@@shiny` is ignored, in entry 0.",)

    def test_unsupported_features_are_reported(self):
        unset_fields = {"vectorized": False, "characterFilter": {"isExclude": False, "names": []}}
        book = load_tavern_book(unset_fields, {"vectorized": True}, {"vectorized": True, "group": "a, b"})
        assert book.notes == (
            "`vectorized` is ignored, in entries 1, 2.",
            "Only the first of several groups is used, in entry 2.",
        )
        assert "`vectorized` is ignored" in str(activate_book(book, "a"))

    def test_novelai(self):
        entries = [
            {"text": "a", "keys": ["/ow+l/i"], "displayName": "Owl", "contextConfig": {"budgetPriority": 400}},
            {"text": "b", "forceActivation": True},
            {"text": "c", "forceActivation": True, "category": "off"},
        ]
        book = load(
            build_png(
                naidata={"lorebookVersion": 5, "entries": entries, "categories": [{"id": "off", "enabled": False}]}
            )
        )
        assert get_included_ids(activate_book(book, "OWWL")) == ["1", "0"]
        assert (book.entries[0].name, book.entries[0].priority) == ("Owl", 400)

    def test_agnai(self):
        entries = [{"entry": "a", "keywords": ["owl"], "weight": weight, "enabled": weight < 3} for weight in (2, 1, 3)]
        assert get_included_ids(activate_book(load({"kind": "memory", "entries": entries}), "owl")) == ["1", "0"]

    def test_risu(self):
        data = [{"key": "cat, owl", "secondkey": "day", "selective": True, "content": "a"}]
        book = load({"type": "risu", "data": [*data, {"alwaysActive": True, "content": "b", "insertorder": 1}]})
        assert run_chat(book, "owl", "owl by day") == [["1"], ["1", "0"]]


def test_saving_keeps_unknown_fields(tmp_path):
    data = {
        "lorebook": {"id": "b", "category": "world", "entryLimit": 5000},
        "entries": [{"id": "e", "content": "梟\ud83d", "order": 7, "position": 7, "tag": {"a": None}, "locked": None}],
        "folders": [{"id": "f", "colour": "red"}],
        "later": 1,
    }
    book = load({"type": "marinara_lorebook", "version": 1, "exportedAt": "then", "data": data})
    path = tmp_path / "book.json"
    save(book, path)
    saved = json.loads(path.read_bytes())
    assert (saved["exportedAt"], saved["data"]["later"], saved["data"]["folders"]) == ("then", 1, data["folders"])
    assert (saved["data"]["lorebook"]["category"], saved["data"]["lorebook"]["entryLimit"]) == ("world", 1000)
    assert data["entries"][0].items() <= saved["data"]["entries"][0].items()
    assert load(path).entries == book.entries


def test_an_imported_book_round_trips():
    book = load(build_card({**OWL_ENTRY, "keys": ["/x/i"], "insertion_order": 5, "extensions": {"delay": 3}}))
    assert load(to_marinara(book)) == book


@pytest.mark.parametrize("number_type", [str, float])
def test_integers_are_accepted_as_strings_and_floats(number_type):
    raw_entry = {"uid": 3, "position": 4, "role": 1, "selectiveLogic": 2, "sticky": 4, "order": 7, "disable": 1}
    (expected,) = load_tavern_book(raw_entry).entries
    (actual,) = load_tavern_book({name: number_type(value) for name, value in raw_entry.items()}).entries
    assert actual == expected


def test_duplicate_ids_get_a_suffix():
    assert [imported.id for imported in load({"entries": [{"uid": 1}, {}, {"uid": 1}]}).entries] == ["1", "1#2", "1#3"]


def test_check_reports_each_kind_of_problem():
    book = Book(
        [
            build_entry("fine"),
            build_entry("off", 3000, enabled=False),
            build_entry("huge", 3000),
            build_entry("first", 1500, constant=True),
            build_entry("second", 1500, constant=True),
            build_entry("keyless", keys=[" "]),
            build_entry("inn", keys=[]),
            build_entry("blank", content=""),
            build_entry("unlucky", probability=0),
            build_entry("waiting", delay_until_recursion=True),
            build_entry("black cat", selective=True, secondary_keys=["cat"], selective_logic="not"),
            build_entry("/x/i"),
            build_entry("bomb", content="{{setvar::x::a}}" + "{{addvar::x::{{getvar::x}}}}" * 40),
        ],
        name="Town",
    )
    problems = check(Lore([book], location=["inn"]), count_words)
    assert {problem.entry: problem.kind for problem in problems} == {
        **dict.fromkeys(("huge", "second"), "never_fits"),
        **dict.fromkeys(("keyless", "blank", "unlucky", "waiting", "black cat"), "never_fires"),
        "/x/i": "bad_pattern",
        "bomb": "bad_macro",
    }
    assert str(problems[0]).startswith("Town, entry huge: It has 3,000 tokens, and the book's `token_budget` is 2,048.")


@pytest.mark.skipif("WINDOWFIT_DATA" not in os.environ, reason="WINDOWFIT_DATA is not set to a directory of real files")
def test_real_files():
    directory = Path(os.environ["WINDOWFIT_DATA"], "lorebooks")
    for name, entry_count in json.loads((directory / "entries.json").read_bytes()).items():
        book = load(directory / name)
        assert len(book.entries) == entry_count
        assert load(to_marinara(book)).entries == book.entries
