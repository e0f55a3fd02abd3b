from conversations import User, build_request_body, build_tool_definition, generate_prose


def test_a_clients_keep_tools_adds_to_the_servers(start_proxy, server):
    tools = [build_tool_definition(f"ledger_{index}", generate_prose(100, index)) for index in range(60)]
    request = build_request_body("openai-chat", [User("Hello.")], tools=tools)
    proxy = start_proxy('max_input = 900\nkeep_tools = ["ledger_41"]')
    assert proxy.send(request | {"windowfit": {"budget": {"keep_tools": ["*_57"]}}}).status == 200
    names = {tool["function"]["name"] for tool in server.calls[0].json["tools"]}
    assert {"ledger_41", "ledger_57"} <= names
    assert len(names) < 10
