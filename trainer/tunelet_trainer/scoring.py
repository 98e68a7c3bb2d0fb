"""Scores generated answers: the base's before step 1, and the result's after the last checkpoint is saved."""

import shutil
import time
from collections.abc import Callable
from functools import partial

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.scores import encode_scores, settings_digest
from tunelet_api.stored import PREDICTIONS, SCORED_WITH, SCORES_FILE, Baseline, ScoredWith
from tunelet_data.chat.tokenizer import load_tokenizer, position_limit
from tunelet_data.scoring.answers import decode_answer
from tunelet_data.scoring.grading import grade
from tunelet_data.scoring.results import Grades, compare, write_predictions
from tunelet_data.scoring.rows import ScoringRow, read_rows
from tunelet_data.token_store import Examples
from tunelet_model.stop_tokens import base_stop_tokens
from tunelet_pod import heartbeat
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir, write
from tunelet_trainer.answering import DistributedDecoder
from tunelet_trainer.generation import Answer, Prompt, StopRule
from tunelet_trainer.parallel.world import World
from tunelet_trainer.step import TrainStep

_POLL_SECONDS = 0.2


def _prompt(row: ScoringRow, validation: Examples | None, has_graph_prefix: bool) -> Prompt:
    if not has_graph_prefix:
        return Prompt(row.prompt_ids)
    assert validation is not None, "such a job has no data.test"
    assert row.example is not None
    return Prompt([0, *row.prompt_ids], validation[row.example].prefix)


class Scorer:
    """All ranks call each method together. `on_progress` gets a percentage, and None when a model is done."""

    def __init__(
        self,
        work: WorkDir,
        world: World,
        train_step: TrainStep,
        validation: Examples | None,
        on_progress: Callable[[int | None], None],
    ) -> None:
        self._work = work
        self._spec = work.job.spec
        self._world = world
        self._train_step = train_step
        self._on_progress = on_progress
        self._rows = read_rows(work.scoring_rows)
        self._prompts = [_prompt(row, validation, bool(work.staged.prefix_width)) for row in self._rows]
        self._base_grades: list[Grades] = []
        self.notices: list[str] = []

        staged = work.staged
        tokenizer = load_tokenizer(work.tokenizer, staged.model_name)
        stop_tokens = frozenset([*staged.stop_tokens, *base_stop_tokens(staged.model_dir)])
        stop_text = staged.stop_text if staged.stop_token is None else ""
        stop = StopRule(stop_tokens, stop_text, partial(decode_answer, tokenizer))
        self._decoder = DistributedDecoder(train_step, world, stop, position_limit(staged.model_dir))
        max_new_tokens = self._spec.evaluation.resolved_max_new_tokens
        self._prompts_digest = identity.digest([max_new_tokens, [row.prompt_ids for row in self._rows]])

    def _answer(self, whose: str) -> list[Answer] | None:
        """Returns the answers of the model as it is now, or None if the job is stopped."""

        def goes_on(done: int) -> bool:
            self._on_progress(100 * done // len(self._rows))
            return not self._work.stop_requested()

        if self._world.rank == 0:
            log.info("Generating the %s's answers to %s prompts", whose, f"{len(self._rows):,}")
        started = time.perf_counter()
        answers = self._decoder.answer_together(self._prompts, goes_on)
        if answers and self._world.rank == 0:
            log.info("The %s has answered in %.1f s", whose, time.perf_counter() - started)
        return answers

    def _grade(self, answers: list[str]) -> list[Grades] | None:
        """Returns the answers' grades on every rank, or None if the job is stopped."""

        def on_progress() -> None:
            heartbeat.send()
            if self._work.stop_requested():
                raise JobError(Reason.INTERRUPTED, "Stopped while grading")

        world = self._world
        share = slice(world.rank, None, world.size)
        grades: list[Grades] = []
        error = None
        try:
            grades = grade(self._spec.graders, self._rows[share], answers[share], on_progress)
        except JobError as raised:
            error = (raised.reason, str(raised))
        errors = list(filter(None, world.all_gather(error)))
        if any(reason == Reason.INTERRUPTED for reason, _ in errors):
            return None
        if errors:  # On every rank, so that no pod takes it for a lost peer and ends before its upload.
            raise JobError(*errors[0])
        by_rank = world.all_gather(grades)
        return [by_rank[row % world.size][row // world.size] for row in range(len(answers))]

    def add_answers(self, baseline: Baseline) -> bool:
        """Gives the baseline the untrained model's answers, unless it has them. Returns False if the job is stopped.

        They are graded now too, so that a grader's error ends the job before it trains.
        """
        if baseline.prompts_digest != self._prompts_digest:
            answers = self._answer("base")
            if answers is None:
                return False
            baseline.answers = [answer.text for answer in answers]
            baseline.cut_answers = sum(answer.is_cut for answer in answers)
            baseline.prompts_digest = self._prompts_digest
        self._note_cut_answers("base", baseline.cut_answers)
        self._base_grades = self._grade(baseline.answers) or []
        self._on_progress(None)
        return bool(self._base_grades)

    def _note_cut_answers(self, whose: str, count: int) -> None:
        if not count:
            return
        notice = f"{count} of the {whose}'s {len(self._rows)} answers were cut off by evaluation.maxNewTokens"
        self.notices.append(notice)
        if self._world.rank == 0:
            log.warning("%s", notice)

    def _load_best(self) -> bool:
        """Waits until the sidecar offers the best step's checkpoint, and loads it. Returns False if stopped first."""
        while True:
            waits, stops = self._world.any_rank_each(not self._work.has_best_checkpoint(), self._work.stop_requested())
            if stops:
                return False
            if not waits:
                self._train_step.load_best(self._work)
                return True
            heartbeat.send()  # The sidecar reports an object store that does not answer.
            time.sleep(_POLL_SECONDS)

    def score_result(self, baseline: Baseline, step: int, is_last_step: bool) -> None:
        """Scores the model of `step`, and hands both models' answers and grades to pod 0's sidecar."""
        if not is_last_step and not self._load_best():
            return
        answers = self._answer("result")
        if answers is None:
            return
        self._note_cut_answers("result", sum(answer.is_cut for answer in answers))
        texts = [answer.text for answer in answers]
        grades = self._grade(texts)
        self._on_progress(None)
        if grades is None or self._world.rank != 0:
            return
        folder = self._work.saving_scores
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / SCORES_FILE).write_bytes(encode_scores(compare(self._base_grades, grades)))
        write_predictions(folder / PREDICTIONS, self._rows, baseline.answers, texts, self._base_grades, grades)
        scored_with = ScoredWith(step=step, settings=settings_digest(self._spec), rows=self._work.scoring_rows_digest())
        scored_with.test_files = self._work.staged.test_digest
        write(folder / SCORED_WITH, scored_with)
        self._work.release_scores()
