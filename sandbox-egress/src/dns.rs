//! Reads a stub resolver's queries, and writes our replies. No I/O.

use std::net::Ipv4Addr;

use hickory_proto::op::{self, Header, Message, MessageType, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

const HEADER: usize = 12;
const SECONDS_TO_LIVE: u32 = 5;

pub(crate) struct Query {
    metadata: Metadata,
    question: op::Query,
    /// A byte that cannot be in a host's name stands as `?`.
    pub(crate) name: String,
}

pub(crate) enum Reply {
    Address(Ipv4Addr),
    NoRecord,
    NoName,
}

impl Query {
    /// Returns `None` unless it is a standard query with one question. Nothing after that is read.
    pub(crate) fn parse(packet: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(packet);
        let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
        let kind = (metadata.message_type, metadata.op_code, counts.queries);
        if kind != (MessageType::Query, OpCode::Query, 1) {
            return None;
        }
        let question = op::Query::read(&mut decoder).ok()?;
        // A first name has nothing to point back to.
        let spelt_out: usize = question.name().iter().map(|label| label.len() + 1).sum();
        if decoder.index() != HEADER + spelt_out + 5 {
            return None;
        }
        let plain = |byte: &u8| {
            if byte.is_ascii_alphanumeric() || b"-_".contains(byte) {
                char::from(*byte)
            } else {
                '?'
            }
        };
        let labels =
            question.name().iter().map(|label| label.iter().map(plain).collect::<String>());
        Some(Self { name: labels.into_iter().collect::<Vec<_>>().join("."), metadata, question })
    }

    pub(crate) fn wants_ipv4(&self) -> bool {
        (self.question.query_type(), self.question.query_class()) == (RecordType::A, DNSClass::IN)
    }

    pub(crate) fn reply(&self, reply: &Reply) -> Option<Vec<u8>> {
        let mut message = Message::response(self.metadata.id, OpCode::Query);
        message.metadata.recursion_desired = self.metadata.recursion_desired;
        message.metadata.authoritative = true;
        message.metadata.recursion_available = true;
        message.add_query(self.question.clone());
        match reply {
            Reply::Address(address) => {
                let name = self.question.name().clone();
                let data = RData::A((*address).into());
                message.add_answer(Record::from_rdata(name, SECONDS_TO_LIVE, data));
            }
            Reply::NoRecord => {}
            Reply::NoName => message.metadata.response_code = ResponseCode::NXDomain,
        }
        message.to_vec().ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const START: &[u8] = b"\x12\x34\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00";

    #[test]
    fn a_dot_within_a_label_is_no_separator() {
        let packet = [START, b"\x09a.example\x04test\x00\x00\x01\x00\x01"].concat();
        assert_eq!(Query::parse(&packet).unwrap().name, "a?example.test");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 5000, ..ProptestConfig::default() })]

        #[test]
        fn any_packet_is_ignored_or_gets_a_reply_that_is_no_query(rest in vec(prop_oneof![0u8..4, any::<u8>()], 0..40)) {
            let packet = [START, &rest].concat();
            if let Some(query) = Query::parse(&packet) {
                let reply = query.reply(&Reply::Address(Ipv4Addr::LOCALHOST)).unwrap();
                prop_assert!(reply.len() <= packet.len() + 16 && reply[..2] == packet[..2] && Query::parse(&reply).is_none());
            }
        }
    }
}
