//! The DNS server that a run's programs use. Their packets are never forwarded: if the name is declared in the
//! manifest, the broker makes a query of its own.

use std::net::IpAddr;

use agsh_base::text;
use agsh_policy::HostName;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};

use crate::request::{Fault, Via};
use crate::resolver::{LOCALHOST, LookupEvent, Purpose, Resolver};

/// The largest query accepted. It leaves room for one question and the client's EDNS options.
pub(crate) const MAX_QUERY_BYTES: usize = 1024;
/// The longest TTL of an answer. A short TTL makes clients ask again well before their access to an address expires.
const MAX_TTL_SECONDS: u64 = 30;

/// Returns the response to a DNS packet, or `None` if the packet is not a query.
pub(crate) async fn answer(resolver: &Resolver, packet: &[u8]) -> Option<Vec<u8>> {
    let query = Message::from_vec(packet).ok().filter(|query| query.metadata.message_type == MessageType::Query)?;
    let mut response = Message::response(query.metadata.id, query.metadata.op_code);
    response.metadata.recursion_desired = query.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    response.metadata.response_code = match &query.queries[..] {
        [question] if query.metadata.op_code == OpCode::Query => {
            response.add_query(question.clone());
            match addresses(resolver, question).await {
                Ok(addresses) => {
                    let seconds =
                        resolver.run.settings().map_or(0, |settings| MAX_TTL_SECONDS.min(settings.admit_seconds / 2));
                    let ttl = seconds.try_into().unwrap_or(0);
                    response.add_answers(
                        addresses
                            .into_iter()
                            .map(|address| Record::from_rdata(question.name().clone(), ttl, RData::from(address))),
                    );
                    ResponseCode::NoError
                }
                Err(Fault::Denied(_) | Fault::Unknown(_) | Fault::Invalid(_)) => ResponseCode::NXDomain,
                Err(_) => ResponseCode::ServFail,
            }
        }
        _ => ResponseCode::NotImp,
    };
    response.to_vec().ok()
}

async fn addresses(resolver: &Resolver, question: &Query) -> Result<Vec<IpAddr>, Fault> {
    let _permit = resolver.run.acquire_permit()?;
    let record_type = question.query_type();
    let labels: Vec<_> = question.name().iter().collect();
    let family = match record_type {
        RecordType::A => Some(true),
        RecordType::AAAA => Some(false),
        _ => None,
    };
    let spelled = text::from_bytes(&labels.join(&b'.'));
    // A dot inside a label would let one name pass for another. PTR queries are treated as invalid and not as denials,
    // because programs make them routinely and cope without an answer.
    let is_plain = question.query_class() == DNSClass::IN
        && record_type != RecordType::PTR
        && labels.iter().all(|label| label.is_ascii() && !label.contains(&b'.'));
    let found = match HostName::parse(&spelled) {
        Ok(name) if is_plain && name.is_localhost() => {
            Ok(LOCALHOST.into_iter().filter(|address| Some(address.is_ipv4()) == family).collect())
        }
        Ok(name) if is_plain => {
            return resolver.resolve(&name, Purpose::Question(family), &record_type.to_string(), Via::Resolver).await;
        }
        _ => Err(Fault::Invalid("this is not the name of a host".into())),
    };
    LookupEvent::new(&resolver.run, spelled, &record_type.to_string(), Via::Resolver).finish(found).await
}
