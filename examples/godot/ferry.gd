# A ferry crosses a river that has an island in the middle. It may pass on either side, close or wide, and with its
# sail up (faster, but slower to turn) or down. Positions are in half-widths of the river.
extends Node2D

const ISLAND_RADIUS = 0.25
const START_SPREAD = 0.1
const SPEEDS = [1.0, 1.3]  # per second; sail down, sail up
const TURN_RATES = [10.0, 5.0]  # per second
const TIME_LIMIT_SECONDS = 6.0
const TIME_COST = 0.05  # per second
const ARRIVAL_REWARD = 1.0
const COLLISION_REWARD = -1.0

var reward = 0.0
var done = false
var needs_reset = true

var _velocity = Vector2.ZERO
var _steering = Vector2.ZERO
var _sail = 0
var _seconds = 0.0
var _final_info = {}


func get_obs_space():
	return {"obs": {"space": "box", "size": [5]}}


func get_action_space():
	return {"sail": {"action_type": "discrete", "size": 2}, "steer": {"action_type": "continuous", "size": 2}}


func get_obs():
	return {"obs": [position.x, position.y, _velocity.x, _velocity.y, _seconds / TIME_LIMIT_SECONDS]}


# Numbers in `info` can be features. With `done`, they describe the episode that has ended.
func get_info():
	return _final_info if done else {"side": position.y, "sail": _sail}


func set_action(action):
	_steering = Vector2(action["steer"][0], action["steer"][1])
	_sail = int(action["sail"])


func _physics_process(delta):
	if needs_reset:
		_reset_ferry()
	if done:  # wait at the start until the end of the last episode has been reported
		return
	_seconds += delta
	_velocity = _velocity.linear_interpolate(_steering * SPEEDS[_sail], TURN_RATES[_sail] * delta)
	var previous_x = position.x
	position = Vector2(max(previous_x + _velocity.x * delta, -1), clamp(position.y + _velocity.y * delta, -1, 1))
	reward += position.x - previous_x - TIME_COST * delta
	if position.x >= 1:
		_end_episode(ARRIVAL_REWARD, true)
	elif position.length() < ISLAND_RADIUS:
		_end_episode(COLLISION_REWARD, false)
	elif _seconds >= TIME_LIMIT_SECONDS:
		_end_episode(0, false)


func _end_episode(final_reward, is_success):
	reward += final_reward
	_final_info = get_info()
	_final_info["is_success"] = is_success
	done = true
	_reset_ferry()


func _reset_ferry():
	position = Vector2(-1, rand_range(-START_SPREAD, START_SPREAD))
	_velocity = Vector2.ZERO
	_steering = Vector2.ZERO
	_seconds = 0.0
	needs_reset = false
