//! Groups that carry on without a rank. Ranks that are killed are in `processes.rs`.

use std::sync::{Barrier, Mutex};
use std::time::Duration;

use pyrosome_comm::ep::Layout;
use pyrosome_comm::{Error, Group, GroupConfig};

use crate::common::moe::Layer;
use crate::common::{PATIENCE, run_with, transports};

fn with_masking(size: usize, work: impl Fn(Group) + Sync) {
    for transport in transports() {
        run_with(size, |config| (config.masking, config.transport) = (true, Some(transport)), &work);
    }
}

fn verify_all(group: &mut Group, absent: &[usize]) {
    for layer in Layer::in_every_layout(&vec![20; group.size()]) {
        layer.verify(group, absent);
    }
}

#[test]
fn a_mask_set_by_hand_can_be_taken_back() {
    with_masking(3, |mut group| {
        verify_all(&mut group, &[]);
        if group.rank() != 1 {
            group.set_masked(1, true).unwrap();
            verify_all(&mut group, &[1]);
            assert_eq!((group.masked(), group.survivors()), (vec![false, true, false], vec![0, 2]));
            assert_eq!(group.mask_reason(1).unwrap(), "rank 1 was masked on request");
            group.clear_masks();
        }
        verify_all(&mut group, &[]);
    });
}

#[test]
fn a_late_rank_is_masked_and_rejoins() {
    let (mailbox, meeting) = (Mutex::new(Vec::new()), Barrier::new(3));
    with_masking(3, |mut group| {
        let layer = Layer::new(&[9; 3], Layout::Slots { max_tokens: 9 });
        let batch = layer.batch(group.rank());
        let dispatch = (group.rank() != 0).then(|| layer.start(&mut group, &batch).unwrap());
        meeting.wait();
        if let Some(dispatch) = dispatch {
            group.set_timeout(Duration::from_secs(1)).unwrap();
            let received = layer.finish(&mut group, dispatch).unwrap();
            group.set_timeout(PATIENCE).unwrap();
            layer.check(&batch, &layer.combine(&mut group, &batch, received).unwrap(), &[0], &[]);
            assert!(group.mask_reason(0).unwrap().contains("did not answer within 1s"));
            assert!(matches!(group.set_masked(0, false), Err(Error::MustRejoin { .. })));
            assert!(matches!(group.all().barrier(), Err(Error::Timeout { .. })));

            let invitation = group.invite(0).unwrap();
            *mailbox.lock().unwrap() = invitation.bytes().to_vec();
            meeting.wait();
            verify_all(&mut group, &[0]);
            group.admit(invitation).unwrap();
        } else {
            meeting.wait();
            assert!(matches!(group.receive(1, 0), Err(Error::Expelled { .. })));
            let invitation = mailbox.lock().unwrap().clone();
            group = Group::rejoin(&invitation).unwrap();
        }
        assert_eq!((group.masked(), group.links().len()), (vec![false; 3], 2));
        verify_all(&mut group, &[]);
        group.all().barrier().unwrap();
    });
}

#[test]
fn two_lost_ranks_rejoin_one_after_the_other() {
    let (mailbox, meeting) = (Mutex::new(Vec::new()), Barrier::new(4));
    with_masking(4, |mut group| {
        verify_all(&mut group, &[]);
        let (rank, mut absent) = (group.rank(), vec![3, 1]);
        let mut member = Some(group).filter(|_| !absent.contains(&rank));
        while let Some(&next) = absent.last() {
            let invitation = member.as_mut().map(|group| {
                verify_all(group, &absent);
                let invitation = group.invite(next).unwrap();
                *mailbox.lock().unwrap() = invitation.bytes().to_vec();
                invitation
            });
            meeting.wait();
            let bytes = mailbox.lock().unwrap().clone();
            meeting.wait();
            match (&mut member, invitation) {
                (Some(group), Some(invitation)) => group.admit(invitation).unwrap(),
                _ if rank == next => member = Some(Group::rejoin(&bytes).unwrap()),
                _ => {}
            }
            absent.pop();
        }
        verify_all(member.as_mut().unwrap(), &[]);
    });
}

#[test]
fn a_rank_that_rejoins_gets_the_timeout_of_the_moment() {
    let (mailbox, meeting) = (Mutex::new(Vec::new()), Barrier::new(2));
    with_masking(2, |mut group| {
        if group.rank() == 0 {
            verify_all(&mut group, &[1]);
            group.set_timeout(Duration::from_millis(300)).unwrap();
            let invitation = group.invite(1).unwrap();
            *mailbox.lock().unwrap() = invitation.bytes().to_vec();
            meeting.wait();
            group.admit(invitation).unwrap();
            meeting.wait();
        } else {
            drop(group);
            meeting.wait();
            let outcome = Group::rejoin(&mailbox.lock().unwrap()).unwrap().receive(0, 0);
            meeting.wait();
            assert!(matches!(outcome, Err(Error::Timeout { timeout, .. }) if timeout.as_millis() == 300));
        }
    });
}

#[test]
fn an_invited_rank_that_never_comes_does_no_harm() {
    let configure =
        |config: &mut GroupConfig| (config.masking, config.connect_timeout) = (true, Duration::from_secs(5));
    run_with(2, configure, |mut group| {
        if group.rank() == 0 {
            verify_all(&mut group, &[1]);
            let invitation = group.invite(1).unwrap();
            for length in 0..invitation.bytes().len() {
                assert!(matches!(Group::rejoin(&invitation.bytes()[..length]), Err(Error::BadInvitation)));
            }
            assert!(matches!(group.admit(invitation), Err(Error::NeverConnected { .. })));
            verify_all(&mut group, &[1]);
        }
    });
}

#[test]
fn masks_need_masking_and_invitations_a_masked_rank() {
    run_with(
        2,
        |_| {},
        |mut group| assert!(matches!(group.set_masked(1 - group.rank(), true), Err(Error::MaskingOff))),
    );
    with_masking(2, |mut group| {
        assert!(matches!(group.invite(1 - group.rank()), Err(Error::NotMasked { .. })));
        assert!(matches!(group.set_masked(2, true), Err(Error::NoSuchRank { .. })));
        group.all().barrier().unwrap();
    });
}
