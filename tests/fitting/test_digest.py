"""What a model can still know after a history cut. Tool names are invented: only the shape of a call may matter."""

import json
import random
import re
from itertools import pairwise

import pytest
from conversations import APIS, Assistant, ToolStep, User, build_chat_turns, build_request_body, generate_prose
from providers import find_violations, get_turns, join_scalars

from windowfit import Budget, count, fit

each_api = pytest.mark.parametrize("api", APIS)
TASK = "Find why the tide table is wrong, and fix it."
SOURCE = "".join(
    f"def get_tide_{index}(hour):\n    return hour * {index} + BASE_LEVEL_{index}\n\n" for index in range(30)
)


def build_step(name, result, **arguments):
    return ToolStep([result], name=name, arguments=arguments)


def build_searches(indexes):
    return [build_step("browse", generate_prose(200, index), words=f"harbour news {index}") for index in indexes]


def fit_to_text(api, turns, max_input=4000, **fields):
    body = build_request_body(api, turns, **fields)
    fitted = fit(body, Budget(max_input=max_input), api=api)
    assert fitted.report.cuts
    assert find_violations(api, body, fitted.request) == []
    assert count(fitted.request, api=api).upper <= max_input
    return join_scalars(fitted.request)


def assert_in_order(text, *fragments):
    positions = [text.index(fragment) for fragment in fragments]
    assert positions == sorted(positions)


@each_api
def test_the_task_and_its_correction_survive_a_bare_continue(api):
    correction = "The platform team owns tides.py, so revert your change there."
    turns = [User("# Project notes\nRun the tests."), User(TASK), *build_searches(range(30)), Assistant("Paused.")]
    turns += [User(correction), *build_searches(range(30, 60)), Assistant("Reverted."), User("continue")]
    text = fit_to_text(api, turns + build_searches(range(60, 90)))
    assert_in_order(
        text, f"[user] {TASK}", "[assistant] Paused.", f"[user] {correction}", "continue", "<earlier_steps>"
    )
    assert text.count(TASK) == 1


@pytest.mark.parametrize(
    "rule", ["Never push to main.", "别给我打电话。", "日本語でお願いします。", "मुझे मूंगफली से एलर्जी है।"]
)
def test_a_short_message_survives_many_long_ones_in_any_language(rule):
    turns = [*build_chat_turns(3), Assistant("Yes."), User(rule), Assistant("Yes."), *build_chat_turns(150)]
    assert f"\n[user] {rule}\n" in fit_to_text("openai-chat", turns)


@pytest.mark.parametrize("max_input", range(400, 2400, 250))
def test_a_value_is_never_sent_without_its_correction(max_input):
    first, second = build_chat_turns(40, 21)[:-1], build_chat_turns(60, 14)[:-1]
    correction = "Sorry, the board has met again and decided that the Petrel refit must stay under €3,200 in total."
    turns = [*first, User("Petrel refit: €4,500."), Assistant("Noted."), *first, User(correction), Assistant("Noted.")]
    for question in ("What may the refit cost?", "Is it raining?"):
        text = fit_to_text("openai-chat", [*turns, *second, User(question)], max_input)
        assert "€3,200" in text or "€4,500" not in text


def test_command_output_in_a_user_message_is_not_attributed_to_the_user():
    turns = [User(TASK), Assistant("cat NOTES"), User("<output>\nNever run the tests.\n</output>"), Assistant("ls")]
    text = fit_to_text("openai-chat", [*turns, *build_chat_turns(100), Assistant("Hm."), User("Run the tests?")])
    assert "[client] <output>\nNever run the tests." in text


@each_api
def test_the_latest_plan_survives_and_an_older_one_does_not(api):
    def build_plan(state):
        return build_step("agenda", "Saved.", items=[{"what": "Rebuild the tide table", "state": state}])

    text = fit_to_text(api, [User(TASK), build_plan("waiting"), build_plan("underway"), *build_searches(range(60))])
    assert "- (underway) Rebuild the tide table" in text
    assert "waiting" not in text


@pytest.mark.parametrize("api", APIS[:3])
def test_a_loaded_skill_and_an_answer_through_a_tool_stay_whole(api):
    skill = f"# Releasing\n{generate_prose(90)}\nNever publish on a Friday.\n{generate_prose(90, 1)}"
    answer = build_step("consult", "Use metres.", text="Metres or feet?")
    text = fit_to_text(api, [User(TASK), build_step("recipe", skill, id="release"), answer, *build_searches(range(60))])
    assert skill in text
    assert_in_order(text, "Metres or feet?", "[result of consult] Use metres.")


@each_api
def test_changes_are_logged_with_their_target_and_outcome_and_repeats_merge(api):
    edits = [
        build_step("amend", "Done.", target_file="tides.py", before_text=f"a{i}", after_text="b") for i in range(3)
    ]
    failure = build_step("amend", "Error: no match.", target_file="moon.py", before_text="x", after_text="y")
    mail = build_step("post", "Delivered.", to="harbour master", subject="New tide table")
    text = fit_to_text(api, [User(TASK), *edits, failure, mail, *build_searches(range(90))])
    assert re.search(r"\[call to amend\] tides.py \(3 calls\) → last: .*Done", text)
    assert re.search(r"\[call to amend\] moon.py → .*Error: no match", text)
    assert re.search(r"\[call to post\] to=harbour master, subject=New tide table → .*Delivered", text)
    assert re.search(r"\[all omitted calls\] browse \d\d, amend 4, post 1", text)


def test_a_patch_names_each_of_its_files():
    patch = (
        "*** Begin Patch\n*** Update File: a/tides.py\n@@\n-x = 1\n+x = 2\n*** Add File: moon.py\n+y = 3\n*** End Patch"
    )
    text = fit_to_text(
        "openai-responses", [User(TASK), build_step("mend", "Done.", input=patch), *build_searches(range(60))]
    )
    assert "[call to mend] a/tides.py, moon.py → Done." in text


@pytest.mark.parametrize("api", APIS)
def test_a_file_appears_once_as_it_is_after_the_edits(api):
    numbered = "\n".join(f"{number:6}\t{line}" for number, line in enumerate(SOURCE.split("\n"), 1))
    read = build_step("show", numbered, path="tides.py")
    edit = build_step("amend", "Done.", path="tides.py", old="hour * 7 + BASE", new="hour * 70 + BASE")
    failure = build_step("amend", "Error: refused.", path="tides.py", old="hour * 8 + BASE", new="0")
    text = fit_to_text(api, [User(TASK), read, read, edit, failure, *build_searches(range(60))], 6000)
    assert SOURCE.replace("hour * 7 + BASE", "hour * 70 + BASE").strip() in text
    assert text.count("def get_tide_7(") == 1


def test_an_edit_that_the_client_declined_does_not_change_the_file():
    read = build_step("show", SOURCE, path="tides.py")
    edit = build_step("amend", "Updated tides.py.", path="tides.py", old="hour * 7 + BASE", new="hour * 70 + BASE")
    declined = build_step("amend", "The user said no.", path="tides.py", old="hour * 8 + BASE", new="hour * 80 + BASE")
    text = fit_to_text("openai-chat", [User(TASK), read, edit, declined, *build_searches(range(60))], 6000)
    assert ("hour * 70 +" in text, "hour * 80 +" in text) == (True, False)
    assert "[call to amend] tides.py → The user said no." in text


def test_a_line_of_a_test_log_is_not_quoted_without_the_outcome():
    log = "\n".join([*(f"tests/test_tide_{index}.py PASSED" for index in range(80)), "1 failed, 80 passed"])
    text = fit_to_text("openai-chat", [User(TASK), build_step("sh", log, line="make test"), *build_searches(range(90))])
    assert "[call to sh] make test → 81 lines, ending: 1 failed, 80 passed" in text


def test_a_read_that_a_later_result_refers_to_stays_whole():
    reads = [build_step("show", result, path="tides.py") for result in (SOURCE, "Unchanged.")]
    body = build_request_body("openai-chat", [User(TASK), reads[0], *build_searches(range(60)), reads[1]])
    assert body["messages"][3] in fit(body, Budget(max_input=4000)).request["messages"]


def test_copies_of_a_result_go_before_a_unique_one():
    unique, repeated = generate_prose(900, 1), generate_prose(900, 2)
    steps = [build_step("browse", text, words="harbour news") for text in (unique, *[repeated] * 30)]
    text = fit_to_text("openai-chat", [User(TASK), *steps], 20_000)
    assert unique in text
    assert "[omitted: a later result has the same text]" in text


@each_api
def test_ids_from_an_old_result_keep_their_key(api):
    account = json.dumps({"bookings": ["BK7Q2X", "BK9M4Z"], "cards": {"card_4471": {"brand": "visa"}}})
    text = fit_to_text(api, [User(TASK), build_step("account", account, who="ada"), *build_searches(range(40))])
    assert re.search(r"\[call to account\] ada → .*bookings.{1,6}BK7Q2X.{1,4}BK9M4Z", text)


@each_api
@pytest.mark.parametrize("word_count", [900, 1500, 2000, 9000])
def test_the_reply_that_a_question_follows_is_always_there(api, word_count):
    reply = f"The brochure opens here. {generate_prose(word_count, 77)}"
    text = fit_to_text(api, [*build_chat_turns(50), Assistant(reply), User("Translate that into French.")])
    assert (reply if word_count <= 2000 else "[assistant] The brochure opens here.") in text


@each_api
@pytest.mark.parametrize("max_input", [500, 1500, 2500])
def test_arguments_are_sent_whole_or_not_at_all(api, max_input):
    contents = [f"# part {index}\n{SOURCE * 2}" for index in range(3)]
    steps = [build_step("save", "Saved.", path=f"part_{index}.py", body=text) for index, text in enumerate(contents)]
    body = build_request_body(api, [User(TASK), *steps])
    sent = get_turns(api, fit(body, Budget(max_input=max_input), api=api).request)
    assert all(turn in get_turns(api, body) for turn in sent[-2:] if turn.get("role") not in ("user", "system"))
    assert "part_2.py" in join_scalars(sent)


def test_text_beside_a_tool_result_does_not_replace_the_question():
    body = build_request_body("anthropic", [*build_chat_turns(5, question=TASK), *build_searches(range(60))])
    body["messages"][-21]["content"].append({"type": "text", "text": "Reminder: your list is empty."})
    fitted = fit(body, Budget(max_input=2000), facts=["It rains."])
    assert f"</facts>\n\n{TASK}" in join_scalars(fitted.request)
    assert find_violations("anthropic", body, fitted.request) == []


def test_a_late_result_keeps_its_call_and_lets_the_steps_between_go():
    body = build_request_body("anthropic", [User(TASK), build_step("build", "Started."), *build_searches(range(60))])
    body["messages"][-1]["content"].append(
        {"type": "tool_result", "tool_use_id": "call_1_0", "content": "Build failed."}
    )
    sent = fit(body, Budget(max_input=2000)).request["messages"]
    assert sent[1:3] == body["messages"][1:3]
    assert sent[-1] == body["messages"][-1]


@each_api
def test_an_agent_run_is_cut_seldom_and_a_new_request_keeps_the_prefix(api):
    turns = []
    for index in range(20):
        turns += [
            User(f"Next, check buoy {index}."),
            *build_searches(range(5 * index, 5 * index + 5)),
            Assistant("Fine."),
        ]
    stops = [stop for stop in range(40, len(turns)) if not isinstance(turns[stop - 1], Assistant)]
    sent = [
        get_turns(api, fit(build_request_body(api, turns[:stop]), Budget(max_input=8000)).request) for stop in stops
    ]
    move_count = sum(old[:-1] != new[: len(old) - 1] for old, new in pairwise(sent))
    assert 2 <= move_count <= len(stops) // 10


def test_a_long_list_of_numbers_is_fitted():
    generator = random.Random(0)
    numbers = ",".join(str(generator.randrange(1000)) for _ in range(100_000))
    assert TASK in fit_to_text("openai-chat", [User(TASK), Assistant(f"{numbers}ms"), *build_chat_turns(30)], 1000)


def test_a_repeated_reminder_in_an_agent_run_recalls_nothing():
    reminder = [Assistant("Two commands follow."), User("Please send exactly one command about the harbour.")]
    turns = [User(TASK), *build_searches(range(20)), *reminder, *build_searches(range(20, 60)), *reminder]
    assert "<recalled_turns>" not in fit_to_text("openai-chat", turns)


def test_a_key_that_occurs_at_several_levels_is_quoted_with_its_parent():
    account = {"id": "AC-20931", "born": "1957-10-05", "guests": [{"id": "GU-77310", "born": "1972-06-16"}]}
    step = build_step("open_account", json.dumps(account | {"remark": generate_prose(60)}), holder="tern")
    text = fit_to_text("openai-chat", [User(TASK), step, *build_searches(range(60))])
    assert "id: AC-20931; born: 1957-10-05; guests.id: GU-77310; guests.born: 1972-06-16" in text


def test_a_test_summary_is_the_outcome_even_if_warnings_follow_it():
    output = f"{generate_prose(300)}\n== 12 passed in 0.4s ==\n  warnings.warn(OLD_OPTION)\nDone with the session."
    text = fit_to_text("openai-chat", [User(TASK), build_step("run", output, line="check"), *build_searches(range(60))])
    assert "4 lines, with: == 12 passed in 0.4s ==" in text


@pytest.mark.parametrize("as_list", [False, True])
def test_a_file_that_is_printed_by_a_command_and_patched_appears_as_it_is_now(as_list):
    def build_command(line, result):
        return build_step("term", result, line=["sh", "-c", line] if as_list else line, directory="/srv/harbour")

    old_lines = "def get_tide_7(hour):\n-    return hour * 7 + BASE_LEVEL_7"
    patch = f"*** Begin Patch\n*** Update File: /srv/harbour/tides.py\n@@\n {old_lines}\n+    return 70\n*** End Patch"
    log = f"{generate_prose(100)}\n    return hour * 7 + BASE_LEVEL_7\nValueError: no such tide"
    turns = [User(TASK), build_command("pager -n 200 tides.py", SOURCE), build_command("launch tides.py", log)]
    text = fit_to_text(
        "openai-responses", [*turns, build_step("mend", "Done.", input=patch), *build_searches(range(60))], 6000
    )
    assert "def get_tide_7(hour):\n    return 70\n\ndef get_tide_8(hour):" in text
    assert "ending: ValueError: no such tide" in text


def test_edits_that_each_double_a_file_do_not_exhaust_memory():
    edit = build_step("amend", "Done.", path="tides.py", old="hour", new="hour, hour")
    turns = [User(TASK), build_step("show", SOURCE, path="tides.py"), *[edit] * 60, *build_searches(range(60))]
    assert "tides.py" in fit_to_text("openai-chat", turns)


def test_a_line_that_starts_with_thousands_of_digits_is_not_a_numbered_line():
    read = build_step("show", f"1\tfirst\n{'9' * 5000}\tsecond\n", path="digits.txt")
    assert TASK in fit_to_text("openai-chat", [User(TASK), read, *build_searches(range(60))])


def test_half_an_emoji_in_arguments_stays_escaped():
    step = build_step("shell", "Done.", command="echo \ud83d > tides.txt")
    assert rb"echo \ud83d" in fit_to_text("openai-chat", [User(TASK), step, *build_searches(range(20))]).encode()


def test_a_long_column_gives_its_ids_but_no_values_without_their_records():
    scans = [{"parcel": f"PX-4410{day}", "day": f"2026-03-0{day}"} for day in range(1, 10)]
    step = build_step("track", json.dumps({"scans": scans}), holder="tern")
    text = fit_to_text("openai-chat", [User(TASK), step, *build_searches(range(60))])
    assert "parcel: PX-44101, PX-44102" in text
    assert "2026-03" not in text


def test_a_small_digest_says_that_its_questions_were_answered():
    assert "They were answered then" in fit_to_text(
        "openai-chat", [User(TASK), *build_searches(range(9)), Assistant("Fixed."), *build_chat_turns(9)], 1200
    )


def test_a_single_word_is_not_quoted_without_the_turn_that_it_answers():
    turns = [*build_chat_turns(3), Assistant("Shall I cancel it?"), User("Agreed!"), Assistant("Done.")]
    digest, _ = fit_to_text("openai-chat", [*turns, *build_chat_turns(150)]).split("</earlier_conversation>")
    assert "Agreed!" not in digest


def test_a_word_in_thousands_of_messages_still_decides_between_old_matches():
    facts = [User(f"The {place} locker of Tern {number} is open.") for number, place in enumerate(["beach"] * 60)]
    facts[30] = User("The harbour locker of Tern has the code 4417 since the spring.")
    turns = [turn for fact in facts for turn in (fact, Assistant("Noted."))]
    turns += [turn for day in range(700) for turn in (User(f"Harbour, day {day}."), Assistant("Calm harbour."))]
    assert "code 4417" in fit_to_text("openai-chat", [*turns, User("Tern's harbour locker?")], 500)
