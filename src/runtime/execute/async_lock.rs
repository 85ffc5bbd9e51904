//! A lock that may be held across awaits, and that blocking and `async` callers can share.
//!
//! The usual kind wakes one waiter. If that is a task whose thread has since blocked on the same
//! lock, nobody ever takes it. This one wakes them all.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::task::{Poll, Waker};

use crate::lock;

const HELD: &str = "a guard has the value until it is dropped";

pub(in crate::runtime) struct AsyncLock<T>(Mutex<State<T>>);

struct State<T> {
    idle: Option<Box<T>>,
    waiting: Vec<Waker>,
}

pub(in crate::runtime) struct Guard<'a, T> {
    mutex: &'a AsyncLock<T>,
    value: Option<Box<T>>,
}

impl<T> AsyncLock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(State { idle: Some(Box::new(value)), waiting: Vec::new() }))
    }

    pub async fn acquire(&self) -> Guard<'_, T> {
        let value = std::future::poll_fn(|context| {
            let mut state = lock(&self.0);
            let value = state.idle.take();
            if value.is_none() && !state.waiting.iter().any(|w| w.will_wake(context.waker())) {
                state.waiting.push(context.waker().clone());
            }
            value.map_or(Poll::Pending, Poll::Ready)
        });
        Guard { value: Some(value.await), mutex: self }
    }

    pub fn is_taken(&self) -> bool {
        lock(&self.0).idle.is_none()
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect(HELD)
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect(HELD)
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        let idle = State { idle: self.value.take(), waiting: Vec::new() };
        let before = std::mem::replace(&mut *lock(&self.mutex.0), idle);
        before.waiting.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::task::{Context, Wake};

    use super::*;

    #[derive(Default)]
    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }

    #[test]
    fn a_waiter_that_is_never_polled_again_holds_up_no_other() {
        let (mutex, flag) = (AsyncLock::new(7), Arc::new(Flag::default()));
        let waker = Waker::from(flag.clone());
        let first = pollster::block_on(mutex.acquire());
        let (mut stalled, mut second) = (pin!(mutex.acquire()), pin!(mutex.acquire()));
        assert!(stalled.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert!(second.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        drop(first);
        assert!(flag.0.load(Relaxed));
        assert_eq!(*pollster::block_on(second), 7);
    }
}
