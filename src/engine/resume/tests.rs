use super::{
    budget::{FREE_WINDOW, HEAD_START, LARGEST_WINDOW},
    exercise::Exercised,
    *,
};
use crate::protocol::Ack;

const PLENTY: usize = 1 << 30;

fn pair(budget: &WindowBudget) -> (Resumable, Resumable) {
    (Resumable::new(SealSide::First, budget), Resumable::new(SealSide::Last, budget))
}

fn pass(from: &mut Resumable, to: &mut Resumable) {
    for part in from.transmit().parts() {
        to.on_input(part);
    }
}

fn say(to: &mut Resumable, segment: Segment) {
    let mut wire = Vec::new();
    segment.encode(&mut wire);
    to.on_input(&wire);
}

/// Sends all that the credit allows, and has it read and acknowledged. Gives the amount.
fn round_trip(first: &mut Resumable, last: &mut Resumable) -> usize {
    while first.write(&[0; 1 << 16]).unwrap() > 0 || first.has_output() {
        pass(first, last);
    }
    let read = last.read(usize::MAX, |_| {}).unwrap().unwrap();
    pass(last, first);
    read
}

#[test]
fn any_script_gives_whole_streams_or_a_reset_at_both_ends() {
    let outcomes: Vec<_> = (0..150)
        .map(|seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            exercise(&(0..random.usize(..600)).map(|_| random.u8(..)).collect::<Vec<_>>())
        })
        .collect();
    for outcome in [Exercised::Whole, Exercised::Reset, Exercised::Attacked] {
        assert!(outcomes.contains(&outcome), "{outcome:?}");
    }
}

#[test]
fn the_window_opens_in_one_round_trip_and_an_idle_stream_gives_it_back() {
    let budget = WindowBudget::new(PLENTY);
    let (mut first, mut last) = pair(&budget);
    let rounds = [(); 2].map(|()| round_trip(&mut first, &mut last));
    assert_eq!(rounds[0], FREE_WINDOW);
    assert!((LARGEST_WINDOW * 99 / 100..=LARGEST_WINDOW).contains(&rounds[1]));
    assert!(PLENTY - budget.left() > LARGEST_WINDOW / 2);

    for _ in 0..2 {
        first.on_beat();
        pass(&mut first, &mut last);
        pass(&mut last, &mut first);
    }
    assert_eq!((budget.left(), first.held(), last.held()), (PLENTY, 0, 0));
    assert!(round_trip(&mut first, &mut last) <= FREE_WINDOW);
}

#[test]
fn a_tunnel_has_a_head_start_while_the_budget_is_ample() {
    let budget = WindowBudget::new(8 * HEAD_START);
    let mut pairs = [(); 5].map(|()| pair(&budget));
    for (first, last) in &mut pairs {
        last.on_session(Mode::Stream);
        pass(last, first);
    }
    assert!(budget.left() > 5 * HEAD_START);
    let (first, last) = &mut pairs[0];
    assert_eq!(round_trip(first, last), HEAD_START);
    let (first, last) = &mut pairs[4];
    assert_eq!(round_trip(first, last), FREE_WINDOW);

    let before = budget.left();
    let (first, last) = &mut pairs[1];
    first.on_beat();
    pass(first, last);
    pass(last, first);
    assert_eq!(budget.left() - before, HEAD_START - FREE_WINDOW);
}

#[test]
fn a_full_budget_slows_a_stream_and_does_not_stop_it() {
    let (mut first, mut last) = pair(&WindowBudget::new(0));
    for _ in 0..10 {
        assert!((FREE_WINDOW / 2..=FREE_WINDOW).contains(&round_trip(&mut first, &mut last)));
    }
}

#[test]
fn busy_streams_share_the_budget_evenly() {
    let [sending, receiving] = [PLENTY, 8 << 20].map(WindowBudget::new);
    let pair =
        || (Resumable::new(SealSide::First, &sending), Resumable::new(SealSide::Last, &receiving));
    let mut streams = [(); 6].map(|()| pair());
    let mut amounts = [0; 6];
    for _ in 0..10 {
        amounts = streams.each_mut().map(|(first, last)| round_trip(first, last));
    }
    assert!(amounts.iter().all(|amount| (900_000..1_100_000).contains(amount)), "{amounts:?}");
}

#[test]
fn a_peer_that_never_acknowledges_pins_no_more_than_the_budget() {
    for size in [1, 1000, 1 << 20] {
        let budget = WindowBudget::new(1 << 20);
        let mut ends = [(); 3].map(|()| Resumable::new(SealSide::Last, &budget));
        for end in &mut ends {
            say(end, Segment::Ack(Ack { received: 0, credit: u64::MAX, epoch: 0 }));
            while end.write(&vec![0; size]).unwrap() > 0 {
                end.transmit();
            }
            assert!(end.held() > FREE_WINDOW / 2);
        }
        let held: usize = ends.iter().map(Resumable::held).sum();
        assert!(held <= (1 << 20) + 3 * FREE_WINDOW, "{held}");
    }
}

#[test]
fn a_count_outside_the_buffer_and_data_beyond_the_credit_are_fatal() {
    let budget = WindowBudget::new(PLENTY);
    for received in [2, 11] {
        let (mut first, _) = pair(&budget);
        first.write(b"0123456789").unwrap();
        first.transmit();
        say(&mut first, Segment::Ack(Ack { received: 5, credit: 0, epoch: 0 }));
        first.on_new_path();
        say(&mut first, Segment::Ack(Ack { received, credit: 0, epoch: 0 }));
        assert_eq!(first.cut(), Some(SealError::Violation(Violation::CountOutsideBuffer)));
    }
    let (_, mut last) = pair(&budget);
    say(&mut last, Segment::Data(u32::MAX));
    last.on_input(&[0; FREE_WINDOW]);
    assert_eq!(last.cut(), None);
    last.on_input(b"x");
    assert_eq!(last.cut(), Some(SealError::Violation(Violation::DataWithoutCredit)));
}

#[test]
fn a_finish_is_confirmed_only_once_all_is_read() {
    let (mut first, mut last) = pair(&WindowBudget::new(0));
    first.write(b"ab").unwrap();
    for is_delivered in [false, false, true] {
        assert_eq!(first.finish(), Ok(false));
        pass(&mut first, &mut last);
        pass(&mut last, &mut first);
        assert_eq!(first.finish(), Ok(is_delivered));
        last.read(1, |_| {}).unwrap();
    }
}

#[test]
fn the_last_word_of_a_finished_stream_makes_up_for_a_lost_acknowledgement() {
    let (mut first, mut last) = pair(&WindowBudget::new(0));
    last.finish().unwrap();
    pass(&mut last, &mut first);
    first.write(b"a").unwrap();
    first.finish().unwrap();
    first.transmit();
    first.on_new_path();
    say(&mut first, Segment::Done);
    assert_eq!((first.finish(), first.is_over()), (Ok(true), true));
}
