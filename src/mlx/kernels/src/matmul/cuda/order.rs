//! Remembers which matmul followed which, so that one can prefetch the weights of the next.
//!
//! Every step launches them in the same order. A wrong guess changes no result.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use mlx_rs::Array;

/// One matmul's place in the order of launches.
pub struct Place {
    /// As words, whatever their type. `None` if the tokens decide which of the weights are read.
    weights: Option<Array>,
    next: RefCell<Weak<Place>>,
}

impl Place {
    pub fn new(weights: Option<Array>) -> Rc<Self> {
        Rc::new(Self { weights, next: RefCell::default() })
    }

    /// Notes a launch, and returns the matmul that followed the last one.
    pub fn launch(self: &Rc<Self>) -> Option<Rc<Self>> {
        thread_local! {
            static LAST: RefCell<Weak<Place>> = RefCell::default();
        }
        if let Some(last) = LAST.replace(Rc::downgrade(self)).upgrade() {
            last.next.replace(Rc::downgrade(self));
        }
        self.next.borrow().upgrade()
    }

    pub fn weights(&self) -> Option<&Array> {
        self.weights.as_ref()
    }
}
