# The game's side of the Godot RL Agents training protocol, for Godot 3. In Godot 4, use that plugin's Sync node.
extends Node

const Ferry = preload("res://ferry.gd")
const TICKS_PER_SECOND = 60
const CONNECT_POLL_MICROSECONDS = 1000

var _options = {"port": 11008, "env_seed": 1, "action_repeat": 4, "speedup": 1, "agents": 32}
var _stream = StreamPeerTCP.new()
var _tick_count = 0
var _pending_reply = ""


func _ready():
	for argument in OS.get_cmdline_args():
		var parts = argument.trim_prefix("--").split("=")
		if parts.size() == 2 and parts[0] in _options:
			_options[parts[0]] = float(parts[1])
	seed(int(_options["env_seed"]))
	Engine.iterations_per_second = int(TICKS_PER_SECOND * _options["speedup"])
	Engine.time_scale = _options["speedup"]
	for _index in range(_options["agents"]):
		add_child(Ferry.new())
	_stream.connect_to_host("127.0.0.1", int(_options["port"]))
	while _stream.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		OS.delay_usec(CONNECT_POLL_MICROSECONDS)
	_stream.set_no_delay(true)


func _physics_process(_delta):
	_tick_count += 1
	if (_tick_count - 1) % int(_options["action_repeat"]) != 0:
		return
	if _pending_reply:
		_send_results(_pending_reply)
		_pending_reply = ""
	while not _pending_reply:
		var message = _receive_message()
		if message == null or message["type"] == "close":
			set_physics_process(false)
			get_tree().quit()
			return
		_handle_message(message)


func _handle_message(message):
	match message["type"]:
		"env_info":
			_send_message({
				"type": "env_info",
				"n_agents": get_child_count(),
				"observation_space": _call_agents("get_obs_space"),
				"action_space": _call_agents("get_action_space"),
			})
		"reset":
			for agent in get_children():
				agent.needs_reset = true
				agent.set_action({"steer": [0, 0], "sail": 0})
			_pending_reply = "reset"
		"action":
			for index in get_child_count():
				get_child(index).set_action(message["action"][index])
			_pending_reply = "step"


func _send_results(type):
	var reply = {"type": type, "obs": _call_agents("get_obs"), "info": _call_agents("get_info"), "reward": [], "done": []}
	for agent in get_children():
		reply["reward"].append(agent.reward)
		reply["done"].append(agent.done)
		agent.reward = 0.0
		agent.done = false
	_send_message(reply)


func _call_agents(method):
	var results = []
	for agent in get_children():
		results.append(agent.call(method))
	return results


func _send_message(message):
	_stream.put_utf8_string(to_json(message))


# Blocks until a frame arrives. Returns null if the trainer has gone.
func _receive_message():
	var header = _stream.get_data(4)
	if header[0] != OK:
		return null
	var length = header[1]
	var payload = _stream.get_data(length[0] | length[1] << 8 | length[2] << 16 | length[3] << 24)
	return parse_json(payload[1].get_string_from_utf8()) if payload[0] == OK else null
