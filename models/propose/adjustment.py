"""Fits one rigid box to all the 2D boxes of each track: at one place, by triangulation, or on a smooth path.

Ground contact, size and parallax each give a range. The errors of the first two are the same in every frame, so the
box's size and its height over the ground are solved for with its places, and the uncertainty does not shrink with
the number of frames unless the viewpoint changes. All tracks of a problem take their Gauss-Newton steps together.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.linalg import solveh_banded

from ..geometry import axis_of
from ..table import Table
from .fitting import heading
from .silhouettes import LIFT, YAW, misfit
from .smoothing import blur, invert, normal_equations, roughness

# For each step, how far errors are widened and how much the first guess counts. The last step is not taken: it tells
# the cost and the uncertainty, which must not lean on the guess.
_STEPS = ((5.0, 1.0), (3.0, 1.0), (1.5, 1.0), (1.0, 1.0), (1.0, 1.0), (1.0, 0.01))
_STRIDE = np.array([3.0, 3.0, 0.3, 0.2, 0.2, 0.2, 0.3])  # the longest step
_BODY = slice(LIFT, YAW)  # the unknowns that all frames of a track share
_APART_S = 1e7  # between the times of successive tracks, so that one path does not bear on the next
_FIX_SLACK, _FIX_GAIN = 1.5, 2.5  # the frames of a track share much of their error
_PACKED = [0, 0, 1], [0, 1, 1]


@dataclass(frozen=True)
class Problem:
    """Tracks of one family, numbered from zero. A row without a sighting has no weight."""

    track: Int[ndarray, " n"]
    category: Int[ndarray, " n"]
    times_s: Float[ndarray, " n"]
    delays_s: Float[ndarray, " n"]  # of the image, after the frame
    seen: Float[ndarray, "n sighting"]
    fixes: Float[ndarray, "n 5"]  # a range by parallax, its deviation, the chance that it holds, and the camera's place
    weights: Float[ndarray, " n"]
    grounds: Float[ndarray, "n 4"]
    start: Float[ndarray, "n 7"]
    held: Float[ndarray, " n"]  # the information with which a LiDAR holds the box where it starts
    guessed: Float[ndarray, " n"]  # that with which the first guess does, lest a wrong 2D box carry it off
    usual: Float[ndarray, "tracks 4"]  # the prior of the lift and the log size
    firmness: Float[ndarray, "tracks 4 4"]  # that prior's information

    @cached_property
    def firsts(self) -> Int[ndarray, " tracks"]:
        return np.flatnonzero(np.diff(self.track, prepend=-1))

    def total(self, values: Float[ndarray, "n *d"]) -> Float[ndarray, "tracks *d"]:
        return np.asarray(np.add.reduceat(values, self.firsts))

    def terms(
        self, states: Float[ndarray, "n 7"], ahead_m: ndarray | float, blunt: float, hold: float
    ) -> tuple[ndarray, ...]:
        """Each row's cost, gradient, Hessian and excess. The priors count in the first row of their track."""
        shown, away, first = states.copy(), (states - self.start)[:, :2], self.firsts
        shown[:, :2] += ahead_m
        cost, gradient, hessian, excess = misfit(self.seen, self.weights, self.category, shown, self.grounds, blunt)
        held = self.held + hold * self.guessed
        cost += held * np.square(away).sum(1) / 2
        gradient[:, :2] += held[:, None] * away
        hessian[:, [0, 1], [0, 1]] += held[:, None]
        unusual = states[first, _BODY] - self.usual
        pull = np.einsum("tij,tj->ti", self.firmness, unusual)
        cost[first] += (pull * unusual).sum(1) / 2
        gradient[first, _BODY] += pull
        hessian[first, _BODY, _BODY] += self.firmness
        return cost, gradient, hessian, excess


@dataclass(frozen=True)
class Fit(Table):
    cost: Float[ndarray, " n"]  # of the row's whole track: the negative logarithm of the hypothesis' likelihood
    state: Float[ndarray, "n 7"]
    velocity_mps: Float[ndarray, "n 2"]
    covariance: Float[ndarray, "n 3"]  # of the place: xx, xy, yy
    yaw_std_rad: Float[ndarray, " n"]
    excess: Float[ndarray, "n 4"]  # see silhouettes.misfit


def _parallax(problem: Problem, states: Float[ndarray, "n 7"], blunt: float) -> tuple[ndarray, ndarray, ndarray]:
    """Like `Problem.terms`, for the ranges of triangulated points. These hold only for what stands still."""
    (reach, std, chance), away = problem.fixes[:, :3].T, states[:, :2] - problem.fixes[:, 3:]
    distance, std = np.hypot(*away.T) + 1e-6, (_FIX_SLACK * std + 0.01) * np.sqrt(blunt)
    ray, miss, trust = away / distance[:, None], (distance - reach) / std, problem.weights * chance
    weight = trust * 3 / (2 + miss**2) / std**2
    gradient, hessian = np.zeros((len(states), 7)), np.zeros((len(states), 7, 7))
    gradient[:, :2] = (weight * miss * std)[:, None] * ray
    hessian[:, :2, :2] = weight[:, None, None] * ray[:, None] * ray[..., None]
    return trust * 1.5 * np.log1p(miss**2 / 2), gradient, hessian


def _settle(problem: Problem, yaw: Float[ndarray, " tracks"], yaw_std: float) -> tuple[ndarray, ...]:
    """The nearest optimum of each box at rest: its cost, state and covariance, and each row's excess."""
    place = problem.total(problem.start[:, :2] * problem.guessed[:, None]) / problem.total(problem.guessed)[:, None]
    state = np.column_stack([place, problem.usual, yaw])
    for blunt, hold in _STEPS:
        *terms, excess = problem.terms(state[problem.track], 0.0, blunt, hold)
        fixed = _parallax(problem, state[problem.track], blunt)
        terms = [own + more for own, more in zip(terms, fixed, strict=True)]
        (cost, gradient, hessian), turned = map(problem.total, terms), (state[:, YAW] - yaw) / yaw_std
        gradient[:, YAW] += turned / yaw_std
        hessian[:, YAW, YAW] += 1 / yaw_std**2
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        state -= (hold == 1) * step / np.abs(step / _STRIDE).max(1, keepdims=True, initial=1)
    # Points that agree speak for rest, as those that disagree speak against it.
    cost = cost + turned**2 / 2 - _FIX_GAIN * problem.total(problem.weights * problem.fixes[:, 2])
    return cost, state, np.linalg.inv(hessian), excess


def fit_still(problem: Problem, road_rad: Float[ndarray, " tracks"], headings: Float[ndarray, "k 3"]) -> Fit:
    """`headings` holds the angles from the road to start from, each with its spread and the cost of choosing it."""
    tried = [_settle(problem, road_rad + angle, spread) for angle, spread, _ in headings]
    costs, states, covariances, excess = (np.array(column) for column in zip(*tried, strict=True))
    costs += headings[:, 2:]
    best, track, rows = costs.argmin(0), problem.track, np.arange(len(problem.track))
    state, chance = states[best, np.arange(len(best))], np.exp((costs.min(0) - costs) / 2)
    chance /= chance.sum(0)
    # Rival headings put the centre elsewhere, which is part of its uncertainty.
    apart = states - state
    spread = (chance[..., None] * (covariances + apart[..., None] * apart[..., None, :])[..., *_PACKED]).sum(0)
    turned = np.sqrt((chance * (np.sin(apart[..., YAW]) ** 2 + covariances[..., YAW, YAW])).sum(0))
    at_rest = np.zeros((len(track), 2))
    return Fit(costs.min(0)[track], state[track], at_rest, spread[track], turned[track], excess[best[track], rows])


def fit_moving(problem: Problem, velocity_mps: Float[ndarray, "n 2"], acceleration: float, speed_mps: float) -> Fit:
    """A box faces the way it goes, or the opposite way. The paths are banded, and the bodies are eliminated."""
    track, states, velocity = problem.track, problem.start.copy(), velocity_mps.copy()
    times, n = problem.times_s + _APART_S * track, len(track)
    axis = 0.05 * axis_of(states[:, YAW])
    states[:, _BODY], slowness = problem.usual[track], 1 / (np.bincount(track)[track] * speed_mps**2)
    for blunt, hold in _STEPS:
        states[:, YAW] = heading(times, axis, velocity)
        cost, gradient, hessian, excess = problem.terms(states, velocity * problem.delays_s[:, None], blunt, hold)
        cost += roughness(times, states[:, :2], velocity, acceleration) + slowness * np.square(velocity).sum(1) / 2
        information, coupling = hessian[:, *_PACKED], hessian[:, :2, _BODY]
        bands, right = normal_equations(times, states[:, :2], information, acceleration, slowness)
        sides = np.zeros((n, 4, 5))
        sides[..., 0], sides[:, :2, 1:] = right.reshape(n, 4) - np.pad(gradient[:, :2], ((0, 0), (0, 2))), coupling
        solved = solveh_banded(bands, sides.reshape(-1, 5), lower=True, check_finite=False).reshape(n, 4, 5)
        step, lever = solved[..., 0] - np.hstack([states[:, :2], velocity]), solved[..., 1:]
        spread = np.linalg.inv(problem.total(hessian[:, _BODY, _BODY] - coupling.swapaxes(1, 2) @ lever[:, :2]))
        pull = problem.total(gradient[:, _BODY] + np.einsum("na,nai->ni", step[:, :2], coupling))
        change = -np.einsum("tij,tj->ti", spread, pull)[track]
        step -= np.einsum("nai,ni->na", lever, change)
        stride = np.abs(np.hstack([step[:, :2] * (problem.weights > 0)[:, None], change]) / _STRIDE[:YAW])
        share = (hold == 1) / np.maximum.reduceat(stride.max(1, initial=1), problem.firsts)[track, None]
        states[:, :YAW] += share * np.hstack([step[:, :2], change])
        velocity += share * step[:, 2:]
    common = (lever[:, :2] @ spread[track] @ lever[:, :2].swapaxes(1, 2))[:, *_PACKED]
    own = invert(blur(times, information, acceleration ** (-1 / 3)) + np.array([1e-2, 0, 1e-2]))
    return Fit(problem.total(cost)[track], states, velocity, common + own, 0.5 / (1 + np.hypot(*velocity.T)), excess)
