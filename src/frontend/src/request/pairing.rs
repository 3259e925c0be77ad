//! Pairs each tool result with its call. Most templates write no ids, so a model pairs them by
//! their order alone.

use std::collections::{HashMap, VecDeque};

use super::{Chat, Message, Role, ToolCall};

impl Chat {
    /// Puts each result just after its call's turn, in the order of the calls, and gives it the name
    /// of its tool. A result whose id matches no call stays where it is.
    pub fn pair_results(&mut self) {
        // Each turn, with a place for the result of each of its calls.
        let mut turns: Vec<(Message, Vec<Option<Message>>)> = Vec::new();
        let mut waiting: HashMap<String, VecDeque<(usize, usize)>> = HashMap::new();
        for mut message in std::mem::take(&mut self.messages) {
            let id = message.tool_call_id.as_ref().filter(|_| message.role == Role::Tool);
            if let Some((turn, call)) = id.and_then(|id| waiting.get_mut(id)?.pop_front()) {
                let (caller, results) = &mut turns[turn];
                message.name.get_or_insert_with(|| caller.tool_calls[call].name.clone());
                results[call] = Some(message);
                continue;
            }
            // Moving a result before an answer would rewrite what that answer was based on.
            if message.role == Role::Assistant && message.tool_calls.is_empty() {
                waiting = HashMap::new();
            }
            // Some clients number the calls of every turn from zero.
            for call in &message.tool_calls {
                waiting.remove(&call.id);
            }
            for (at, call) in message.tool_calls.iter().enumerate() {
                waiting.entry(call.id.clone()).or_default().push_back((turns.len(), at));
            }
            let results = vec![None; message.tool_calls.len()];
            turns.push((message, results));
        }
        for (turn, mut results) in turns {
            while results.pop_if(|result| result.is_none()).is_some() {}
            // An empty result keeps the later ones in their places.
            let or_empty = |(result, call): (Option<Message>, &ToolCall)| {
                result.unwrap_or_else(|| Message {
                    name: Some(call.name.clone()),
                    tool_call_id: Some(call.id.clone()),
                    ..Message::new(Role::Tool, "")
                })
            };
            let results = Vec::from_iter(results.into_iter().zip(&turn.tool_calls).map(or_empty));
            self.messages.push(turn);
            self.messages.extend(results);
        }
    }
}
