use super::*;
use crate::instances::ledger::Spec;
use pyrosome_store::ModelName;

fn on(owner: &str) -> Assignment {
    Assignment { owner: owner.to_owned(), ..Assignment::default() }
}

/// Node a of a and b, with one instance that it owns.
struct Fixture {
    ledger: Ledger,
    reconciler: Reconciler,
    view: View,
    epoch: u64,
}

impl Fixture {
    fn new() -> Self {
        let mut ledger = Ledger::new("a".into());
        let reconciler = Reconciler::new("a".into(), &ledger);
        let spec = Spec::new(ModelName::parse("m").unwrap(), Default::default());
        ledger.create(Spec { pinned: true, ..spec }, on("a"), 100);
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

    fn fail(&mut self, blame: Blame) {
        let crash = Error::Instance { model: "m".into(), phase: "loading".into(), cause: "it crashed".into(), blame };
        self.reconciler.failed(self.epoch, Some("b".into()), blame, crash, self.view.now);
    }

    fn phase(&self) -> &Phase {
        &self.reconciler.controllers["m"].phase
    }
}

#[test]
fn failures_back_off_avoid_their_node_and_then_last_until_the_members_change() {
    let mut node = Fixture::new();
    let tries = [(); 5].map(|()| {
        let (order, wait) = node.launch();
        node.fail(Blame::Rank);
        (wait, order.avoid.contains(&"b".to_owned()))
    });
    assert_eq!(tries, [(0, false), (0, false), (500, false), (1000, true), (2000, true)]);
    node.view.capacity += 1;
    assert!(node.order_within(3600).is_none());
    assert!(matches!(node.phase(), Phase::GaveUp(error) if error.to_string().contains("it crashed (tried 5 times")));
    node.view.members += 1;
    assert!(node.launch().0.avoid.is_empty());
}

#[test]
fn a_request_gives_an_instance_that_has_given_up_one_more_try() {
    let mut node = Fixture::new();
    for tries in 1..=20 {
        node.launch();
        node.fail(Blame::Rank);
        if tries >= 5 {
            assert!(node.order_within(60).is_none());
            node.reconciler.retry("m");
        }
    }
}

#[test]
fn a_node_that_sleeps_again_and_again_uses_up_no_tries() {
    let mut node = Fixture::new();
    for _ in 0..20 {
        let (order, wait) = node.launch();
        assert!(wait == 0 && order.avoid.is_empty());
        node.reconciler.ready(node.epoch, node.view.now);
        node.fail(Blame::Absence);
    }
}

#[test]
fn what_cannot_run_is_launched_again_only_on_other_files() {
    let on_files = |stamp: &str| {
        let identity =
            serde_json::from_value(serde_json::json!({"stamps": [stamp], "holders": [], "place": ""})).unwrap();
        Ok(Some(Assignment { identity: Some(identity), ..on("a") }))
    };
    let mut node = Fixture::new();
    let (order, _) = node.order_within(1).unwrap();
    assert!(node.answer(&order, on_files("broken")));
    node.fail(Blame::Model);
    for (stamp, launches) in [("broken", false), ("broken", false), ("repaired", true)] {
        let (order, _) = node.order_within(1).unwrap();
        assert!(order.avoid.contains(&"b".to_owned()));
        assert_eq!(node.answer(&order, on_files(stamp)), launches);
        assert!(node.order_within(60).is_none());
        node.reconciler.retry("m");
    }
}

#[test]
fn rare_failures_never_add_up() {
    let mut node = Fixture::new();
    for _ in 0..20 {
        assert_eq!(node.launch().1, 0);
        node.reconciler.ready(node.epoch, node.view.now);
        assert!(node.order_within(61).is_none() && node.ledger.get("m").unwrap().assignment.served);
        node.fail(Blame::Rank);
    }
}

#[test]
fn an_instance_without_room_keeps_its_cause_and_returns_with_capacity() {
    let mut node = Fixture::new();
    node.launch();
    node.fail(Blame::Rank);
    let (order, _) = node.order_within(1).unwrap();
    node.answer(&order, Err(Error::Placement { model: "m".into(), reason: "too big".into() }));
    assert!(node.order_within(20).is_none());
    let Phase::Blocked { error, .. } = node.phase() else { panic!() };
    assert!(error.to_string().contains("it crashed") && error.to_string().contains("too big"));
    node.view.capacity += 1;
    assert_eq!(node.launch().1, 0);
}

#[test]
fn only_an_idle_instance_moves_and_only_a_change_prompts_a_review() {
    let mut node = Fixture::new();
    node.launch();
    let first = node.epoch;
    assert!(node.order_within(60).is_none());
    node.view.idle.insert(first);
    let (review, _) = node.order_within(1).unwrap();
    assert!(review.purpose == Purpose::Review && !node.answer(&review, Ok(None)));
    assert!(node.order_within(60).is_none());

    node.view.capacity += 1;
    let (review, _) = node.order_within(1).unwrap();
    node.view.idle.clear();
    assert!(!node.answer(&review, Ok(Some(on("b")))) && node.reconciler.runs(first));
    node.view.idle.insert(first);
    let (review, _) = node.order_within(1).unwrap();
    assert!(!node.answer(&review, Ok(Some(on("b")))) && !node.reconciler.runs(first));
    assert_eq!(node.ledger.get("m").unwrap().assignment.owner, "b");
}

#[test]
fn a_node_that_was_away_listens_before_it_acts() {
    let mut node = Fixture::new();
    node.reconciler = Reconciler::new("a".into(), &node.ledger);
    assert_eq!(node.launch().1, 3000);
    node.fail(Blame::Rank);
    node.view.now += Duration::from_secs(60);
    assert_eq!(node.launch().1, 3000);
}
