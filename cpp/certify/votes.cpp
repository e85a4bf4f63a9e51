#include "certify/votes.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

namespace tempreg {

Label read_checked_vote(const Votes& votes, std::size_t row, std::size_t head, LabelSet label_set) {
  return votes.visit([&]<class Integer>() {
    Integer vote;
    std::memcpy(&vote, votes.get_address(row, head), sizeof vote);
    if (std::cmp_less(vote, abstention) || std::cmp_greater(vote, label_set.max_label)) {
      throw std::invalid_argument("The vote at row " + std::to_string(votes.first_row + row) +
                                  ", head " + std::to_string(head) + " is " + std::to_string(vote) +
                                  ". Give a label from 0 to " +
                                  std::to_string(label_set.max_label) + ", or -1 to abstain.");
    }
    return static_cast<Label>(vote);
  });
}

}  // namespace tempreg
