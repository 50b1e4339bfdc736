"""A sequential reference implementation of Farmworld in plain Python. It reads the same noise as the JAX one."""

from dataclasses import dataclass

import numpy as np

DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


@dataclass
class Unit:
    kind: str
    cell: tuple[int, int]
    facing: str
    health: int
    haystack: bool = False
    respawn_time: int = -1
    niche: str = ""


class ReferenceFarmworld:
    def __init__(self, env, coordinates, facings):
        self.env = env
        self.time = 0
        self.unit_settings = {"agent": env.agents, "chicken": env.chickens, "tower": env.towers}
        kinds = [kind for kind, settings in self.unit_settings.items() for _ in range(settings.count)]
        self.units = [
            Unit(kind, tuple(cell), list(DIRECTIONS)[facing], self.unit_settings[kind].health)
            for kind, cell, facing in zip(kinds, coordinates, facings, strict=True)
        ]
        self.agents = self.units[: env.agents.count]
        rows = env.map.splitlines() or ["." * env.columns] * env.rows
        self.open_cells = {
            (row_index, column_index)
            for row_index, row in enumerate(rows)
            for column_index, symbol in enumerate(row)
            if symbol != "#"
        }

    def get_occupants(self):
        return {unit.cell: unit for unit in self.units if unit.health > 0}

    def step(self, actions, noise):
        """Return each agent's reward, whether it died, and the set of features that are 1."""
        self.time += 1
        action_names = [self.env.actions[action] for action in actions]
        alive = [agent.health > 0 for agent in self.agents]
        order = sorted(range(len(self.agents)), key=lambda slot: noise[slot])
        events = [set() for _ in self.agents]
        occupants = self.get_occupants()

        attacker_slots = [slot for slot in order if action_names[slot] in ("mine", "attack")]
        targets = {
            slot: occupants[cell] for slot in attacker_slots if (cell := get_faced_cell(self.agents[slot])) in occupants
        }
        for slot, target in targets.items():
            if self.agents[slot].health > 0 and target.health > 0:
                self.apply_hit(self.agents[slot], action_names[slot], target, events[slot])
        for slot, target in targets.items() if self.env.share_food else ():
            eaten_event = f"{target.kind}s_eaten"
            shares_food = target.kind != "agent" and target.health == 0 and eaten_event not in events[slot]
            if shares_food and self.agents[slot].health > 0:
                self.add_food(self.agents[slot], target)
                events[slot].add(eaten_event)

        for slot in order:
            agent = self.agents[slot]
            if (
                action_names[slot] in DIRECTIONS
                and agent.health > 0
                and self.try_move(agent, action_names[slot], occupants)
            ):
                events[slot].add("moved")

        for agent in self.agents:
            agent.health = max(agent.health - self.env.agents.hunger, 0)
        for slot, unit in enumerate(self.units):
            if unit.respawn_time == self.time:
                free = sorted(self.open_cells - set(self.get_occupants()))
                unit.cell = free[int(noise[slot] * np.float32(len(free)))]
                unit.health = self.unit_settings[unit.kind].health
                unit.haystack = False
        occupants = self.get_occupants()
        probability = self.env.chickens.move_probability
        chickens = [unit for unit in self.units if unit.kind == "chicken"]
        for chicken, uniform in zip(chickens, noise[len(self.units) :], strict=False):
            if chicken.health > 0 and uniform < probability:
                self.try_move(chicken, list(DIRECTIONS)[int(4 * uniform / probability)], occupants)

        died = [was_alive and agent.health == 0 for was_alive, agent in zip(alive, self.agents, strict=True)]
        return [self.env.reward * was_alive for was_alive in alive], died, events

    def apply_hit(self, agent, action_name, target, events):
        if target.kind == "agent":
            if action_name == "attack":
                events.add("agent_hits")
                target.health = max(target.health - self.env.agents.damage, 0)
                if target.health == 0:
                    self.add_food(agent, target)
            return
        events.add(f"{target.kind}_hits")
        if action_name != ("mine" if target.haystack else "attack"):
            return
        if self.env.niche and action_name == "attack":
            agent.niche = agent.niche or target.kind
            if agent.niche != target.kind:
                events.add("blunders")
                return
        target.health -= 1
        if target.health > 0:
            return
        if target.kind == "tower" and not target.haystack:
            target.haystack = True
            target.health = self.env.towers.health
        else:
            target.respawn_time = self.time + self.unit_settings[target.kind].cooldown
            self.add_food(agent, target)
            events.add(f"{target.kind}s_eaten")

    def add_food(self, agent, target):
        agent.health = max(0, min(agent.health + self.unit_settings[target.kind].food, self.env.agents.health))

    def try_move(self, unit, direction, occupants):
        unit.facing = direction
        if get_faced_cell(unit) not in self.open_cells or get_faced_cell(unit) in occupants:
            return False
        del occupants[unit.cell]
        unit.cell = get_faced_cell(unit)
        occupants[unit.cell] = unit
        return True

    def observe(self, agent):
        occupants = self.get_occupants()
        radius = self.env.radius
        diamond = self.env.observation == "diamond"
        obs = []
        for row_offset in range(-radius, radius + 1):
            for column_offset in range(-radius, radius + 1):
                if diamond and abs(row_offset) + abs(column_offset) > radius:
                    continue
                cell = (agent.cell[0] + row_offset, agent.cell[1] + column_offset)
                kind, health, facing = "ground" if cell in self.open_cells else "fence", 0, 0
                if unit := occupants.get(cell):
                    kind, health = unit.kind, unit.health / self.unit_settings[unit.kind].health
                    facing = (not unit.haystack) if kind == "tower" else list(DIRECTIONS).index(unit.facing) / 3
                if diamond:
                    obs.append(["ground", "agent", "chicken", "tower", "fence"].index(kind) / 4)
                else:
                    obs += [kind == name for name in ("ground", "agent", "tower", "chicken")]
                obs += [health, facing]
        return obs


def get_faced_cell(unit):
    row_offset, column_offset = DIRECTIONS[unit.facing]
    return unit.cell[0] + row_offset, unit.cell[1] + column_offset
