use super::*;
use crate::instances::ledger::Spec;
use pyrosome_store::ModelName;

fn on(owner: &str) -> Assignment {
    Assignment { owner: owner.to_owned(), ..Assignment::default() }
}

fn crash() -> Error {
    Error::Instance { model: "m".into(), phase: "loading".into(), cause: "it crashed".into() }
}

/// Node a of a and b, with one instance that it owns.
struct Bench {
    ledger: Ledger,
    reconciler: Reconciler,
    view: View,
    epoch: u64,
}

impl Bench {
    fn new() -> Self {
        let mut ledger = Ledger::new("a".into(), Vec::new());
        let reconciler = Reconciler::new("a".into(), &ledger);
        ledger.create(
            Spec { pinned: true, ..Spec::new(ModelName::parse("m").unwrap(), Default::default()) },
            on("a"),
            100,
        );
        Self { ledger, reconciler, view: View { nodes: ["a".into(), "b".into()].into(), ..View::default() }, epoch: 0 }
    }

    /// The next order within `seconds`, and how many milliseconds it took.
    fn order_within(&mut self, seconds: u64) -> Option<(Order, u64)> {
        (0..seconds * 4).find_map(|step| {
            let order = self.reconciler.tick(&mut self.ledger, &self.view).pop();
            self.view.now += Duration::from_millis(if order.is_some() { 0 } else { 250 });
            order.map(|order| (order, step * 250))
        })
    }

    fn answer(&mut self, order: &Order, answer: Result<Option<Assignment>, Error>) -> bool {
        self.epoch += 1;
        self.reconciler.placed(&mut self.ledger, &self.view, order, answer, self.epoch)
    }

    fn launch(&mut self) -> (Order, u64) {
        let (order, wait) = self.order_within(10).unwrap();
        assert!(self.answer(&order, Ok(Some(on("a")))));
        (order, wait)
    }

    fn fail(&mut self) {
        self.fail_with(Blame::Rank);
    }

    fn fail_with(&mut self, blame: Blame) {
        self.reconciler.failed(self.epoch, Some("b".into()), blame, crash(), self.view.now);
    }

    fn phase(&self) -> &Phase {
        &self.reconciler.controllers["m"].phase
    }
}

#[test]
fn failures_back_off_avoid_their_node_and_then_last_until_the_members_change() {
    let mut bench = Bench::new();
    let tries = [(); 5].map(|()| {
        let (order, wait) = bench.launch();
        bench.fail();
        (wait, order.avoid.contains(&"b".to_owned()))
    });
    assert_eq!(tries, [(0, false), (0, false), (500, false), (1000, true), (2000, true)]);
    bench.view.capacity += 1;
    assert!(bench.order_within(3600).is_none());
    assert!(matches!(bench.phase(), Phase::GaveUp(error) if error.to_string().contains("it crashed (tried 5 times")));
    bench.view.members += 1;
    assert!(bench.launch().0.avoid.is_empty());
}

#[test]
fn a_request_gives_an_instance_that_has_given_up_one_more_try() {
    let mut bench = Bench::new();
    for tries in 1..=20 {
        bench.launch();
        bench.fail();
        if tries >= 5 {
            assert!(bench.order_within(60).is_none());
            bench.reconciler.retry("m");
        }
    }
}

#[test]
fn a_node_that_sleeps_again_and_again_uses_up_no_tries() {
    let mut bench = Bench::new();
    for _ in 0..20 {
        let (order, wait) = bench.launch();
        assert!(wait == 0 && order.avoid.is_empty());
        bench.reconciler.ready(bench.epoch, bench.view.now);
        bench.fail_with(Blame::Absence);
    }
}

#[test]
fn what_cannot_run_is_launched_again_only_on_other_files() {
    let on_files = |stamp: &str| {
        let identity =
            serde_json::from_value(serde_json::json!({"stamps": [stamp], "holders": [], "place": ""})).unwrap();
        Ok(Some(Assignment { identity: Some(identity), ..on("a") }))
    };
    let mut bench = Bench::new();
    let (order, _) = bench.order_within(1).unwrap();
    assert!(bench.answer(&order, on_files("broken")));
    bench.fail_with(Blame::Model);
    for (stamp, launches) in [("broken", false), ("broken", false), ("repaired", true)] {
        let (order, _) = bench.order_within(1).unwrap();
        assert!(order.avoid.contains(&"b".to_owned()));
        assert_eq!(bench.answer(&order, on_files(stamp)), launches);
        assert!(bench.order_within(60).is_none());
        bench.reconciler.retry("m");
    }
}

#[test]
fn rare_failures_never_add_up() {
    let mut bench = Bench::new();
    for _ in 0..20 {
        assert_eq!(bench.launch().1, 0);
        bench.reconciler.ready(bench.epoch, bench.view.now);
        assert!(bench.order_within(61).is_none() && bench.ledger.get("m").unwrap().assignment.served);
        bench.fail();
    }
}

#[test]
fn an_instance_without_room_keeps_its_cause_and_returns_with_capacity() {
    let mut bench = Bench::new();
    bench.launch();
    bench.fail();
    let (order, _) = bench.order_within(1).unwrap();
    bench.answer(&order, Err(Error::Placement { model: "m".into(), reason: "too big".into() }));
    assert!(bench.order_within(20).is_none());
    let Phase::Blocked { error, .. } = bench.phase() else { panic!() };
    assert!(error.to_string().contains("it crashed") && error.to_string().contains("too big"));
    bench.view.capacity += 1;
    assert_eq!(bench.launch().1, 0);
}

#[test]
fn only_an_idle_instance_moves_and_only_a_change_prompts_a_review() {
    let mut bench = Bench::new();
    bench.launch();
    let first = bench.epoch;
    assert!(bench.order_within(60).is_none());
    bench.view.idle.insert(first);
    let (review, _) = bench.order_within(1).unwrap();
    assert!(review.purpose == Purpose::Review && !bench.answer(&review, Ok(None)));
    assert!(bench.order_within(60).is_none());

    bench.view.capacity += 1;
    let (review, _) = bench.order_within(1).unwrap();
    bench.view.idle.clear();
    assert!(!bench.answer(&review, Ok(Some(on("b")))) && bench.reconciler.runs(first));
    bench.view.idle.insert(first);
    let (review, _) = bench.order_within(1).unwrap();
    assert!(!bench.answer(&review, Ok(Some(on("b")))) && !bench.reconciler.runs(first));
    assert_eq!(bench.ledger.get("m").unwrap().assignment.owner, "b");
}

#[test]
fn a_node_that_was_away_listens_before_it_acts() {
    let mut bench = Bench::new();
    bench.reconciler = Reconciler::new("a".into(), &bench.ledger);
    assert_eq!(bench.launch().1, 3000);
    bench.fail();
    bench.view.now += Duration::from_secs(60);
    assert_eq!(bench.launch().1, 3000);
}
