"""`Progress` against a model that only counts."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from batchwell.progress.place import BatchInfo, Place
from batchwell.progress.progress import Progress

EPOCHS, STEPS = st.integers(0, 3), st.integers(0, 3)


class OnePassAtATime(RuleBasedStateMachine):
    """Places are (epoch, step). `saved` is what `state_dict` describes, `begins` where a new pass would."""

    def __init__(self):
        super().__init__()
        self.progress = Progress()
        self.saved = self.begins = (0, 0)
        self.earlier = []
        self.running = None
        self.abandoned = None

    @rule(epoch=EPOCHS)
    def choose_epoch(self, epoch):
        self.progress.epoch_chosen(epoch)
        if epoch != self.begins[0]:
            self.begins = (epoch, 0)
        self.saved, self.earlier, self.running = self.begins, [], None

    @rule(epoch=EPOCHS, step=STEPS)
    def load(self, epoch, step):
        self.progress.state_loaded(Place(epoch, step, is_loaded=True))
        self.saved = self.begins = (epoch, step)
        self.earlier, self.running = [], None

    @rule()
    def begin(self):
        place = self.progress.upcoming
        self.abandoned = self.running if self.earlier else None
        self.running = self.progress.pass_begun(place), place
        self.saved, self.earlier = self.begins, []

    @precondition(lambda self: self.running)
    @rule(is_interrupted=st.booleans())
    def deliver(self, is_interrupted):
        ticket, place = self.running
        before, place = self.progress.now, place._replace(step=place.step + 1)
        self.progress.batch_delivered(ticket, place, BatchInfo(place.epoch, place.step - 1, None, None))
        if is_interrupted:
            self.progress.undo(before)
            return
        self.running, self.earlier = (ticket, place), [self.saved, *self.earlier][:2]
        self.saved, self.begins = (place.epoch, place.step), (place.epoch + 1, 0)

    @precondition(lambda self: self.running)
    @rule()
    def end(self):
        ticket, place = self.running
        self.progress.pass_ended(ticket, place)
        self.saved = self.begins = (place.epoch + 1, 0)
        self.earlier, self.running = [], None

    @precondition(lambda self: self.abandoned)
    @rule()
    def an_older_pass_goes_on_and_changes_nothing(self):
        ticket, place = self.abandoned
        self.progress.batch_delivered(ticket, place._replace(step=9), BatchInfo(place.epoch, 8, None, None))
        self.progress.pass_ended(ticket, place)

    @invariant()
    def agrees(self):
        assert self.progress.upcoming[:2] == self.begins
        for steps_back, expected in enumerate([self.saved, *self.earlier]):
            assert self.progress.place(steps_back)[:2] == expected


TestProgress = OnePassAtATime.TestCase
